import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sg
from tests.injection.reference import Guess, batch, decoupled, step, three_stages


@pytest.mark.parametrize("factor", [1, 50])
@pytest.mark.parametrize("frozen", [False, True])
def test_measures_compare_with_full_backprop(factor, frozen):
    model, (x, y) = three_stages(), batch()
    first = model[0](x)
    second = model[1](first)
    true, at_second = torch.autograd.grad(F.cross_entropy(model[2](second), y), [first, second])
    model[0].requires_grad_(not frozen)
    net = decoupled(model)
    guesses = [each for each in net.modules() if isinstance(each, Guess)]
    synthetic = guesses[0](first, y) / 12
    step(net, x, y)
    measures = net.diagnose(x, y, lambda output, y: factor * F.cross_entropy(output, y))
    expected = {
        "cut/0/cosine": F.cosine_similarity(synthetic.flatten(), true.flatten(), dim=0),
        "cut/0/norm_ratio": synthetic.norm() / true.norm(),
        "cut/0/sign_agreement": (synthetic.sign() == true.sign()).float().mean(),
        "cut/1/predictor_loss": (guesses[1](second, y) - 12 * at_second).square().sum() / 12,
    }
    for name, value in expected.items():
        assert measures[name] == pytest.approx(value.item(), rel=1e-4)


def test_training_is_bit_identical_with_diagnostics_at_any_moment():
    def train(diagnosing):
        torch.manual_seed(0)
        layers = [nn.ReLU(inplace=True), nn.Linear(5, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 4)]
        net = sg.decouple(nn.Sequential(*layers), [3], example=batch()[0], num_classes=4)
        optimizer, held_out = torch.optim.Adam(net.parameters()), batch()
        diagnose = (lambda: net.diagnose(*held_out)) if diagnosing else (lambda: None)
        for _ in range(3):
            x, y = batch()
            optimizer.zero_grad()
            with net.conditioned_on(y):
                diagnose()
                loss = F.cross_entropy(net(x), y)
            diagnose()
            loss.backward()
            diagnose()
            optimizer.step()
        return net.state_dict(), held_out, torch.get_rng_state()

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


@pytest.mark.parametrize("part", [lambda net: net, lambda net: net.model])
def test_works_in_eval_mode_and_stays_there(part):
    net, (x, y) = decoupled(), batch()
    expected = net.diagnose(x, y)
    part(net).eval()
    with torch.no_grad():
        assert net.diagnose(x, y) == expected
    F.cross_entropy(net(x), y).backward()
    assert not net.model.training and all(each.grad is None for each in net.predictors.parameters())
