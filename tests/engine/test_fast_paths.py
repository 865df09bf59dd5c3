import copy
from functools import partial

import pytest
import torch
from torch import nn

from sg import decouple, kernels, methods, torch_internals
from sg.models import FCN
from sg.stages.learner import Learner
from tests.networks import assert_same_weights, engine_for


def trained(predictor, **options):
    torch.manual_seed(0)
    model = FCN((256,), 10, layers=3, activation="tanh")
    data = [(torch.randn(128, 256), torch.randint(10, (128,))) for _ in range(4)]
    engine = engine_for(
        model, data, methods.DNI(predictor), optimizer=partial(torch.optim.SGD, lr=0.05), **options
    )
    engine.run(data)
    return torch.cat(
        [
            (after - before).flatten()
            for after, before in zip(engine.model.parameters(), model.parameters(), strict=True)
        ]
    )


@pytest.mark.parametrize("predictor", ["linear", "mlp", "critic"])
def test_onednn_products_give_the_reference_update(predictor, monkeypatch):
    calls, product = [], torch_internals.onednn_linear
    monkeypatch.setattr(torch_internals, "onednn_linear", lambda *args: calls.append(1) or product(*args))
    expected = trained(predictor)
    assert not calls
    assert (trained(predictor, kernels="onednn") - expected).norm() < 1e-3 * expected.norm()
    assert calls


def test_decouple_takes_onednn_for_a_large_predictor_and_gets_the_same_gradients(monkeypatch):
    calls, product = [], torch_internals.onednn_linear
    monkeypatch.setattr(torch_internals, "onednn_linear", lambda *args: calls.append(1) or product(*args))
    x, y, found = torch.randn(128, 8), torch.randint(3, (128,)), []
    model = nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 3))
    for choice in ("default", "onednn"):
        net = decouple(copy.deepcopy(model), ["1"], example=x, predictor="linear", kernels=choice)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(x), y).backward()
            optimizer.step()
        assert bool(calls) == (choice == "onednn")
        found.append([each.grad for each in net.parameters()])
    assert all(each.any() for each in found[0])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("predictor", ["linear", "critic"])
def test_bf16_stays_close_to_fp32(predictor):
    expected = trained(predictor)
    assert 0 < (trained(predictor, precision="bf16") - expected).norm() < 0.05 * expected.norm()


def test_the_measured_choice_is_remembered(tmp_path, monkeypatch):
    monkeypatch.setattr(kernels, "user_cache_path", lambda name: tmp_path)
    answers = iter(["onednn", "default"])
    monkeypatch.setattr(kernels, "_measure", answers.__next__)
    assert [kernels._remembered_choice.__wrapped__() for _ in range(2)] == ["onednn", "onednn"]


def test_a_fused_optimiser_gets_gradients_in_the_parameters_layout():
    layer = nn.Linear(3, 3, bias=False)
    gradient, before = torch.arange(9.0).reshape(3, 3).T, layer.weight.detach().clone()
    learner = Learner(layer, partial(torch.optim.SGD, lr=1.0))
    learner.apply([gradient])
    torch.testing.assert_close(layer.weight.detach(), before - gradient)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_the_direct_adam_update_is_the_optimisers_own(kind):
    factory = partial(kind, lr=0.1, betas=(0.8, 0.9), weight_decay=0.05)
    ours = nn.Linear(3, 2)
    theirs = copy.deepcopy(ours)
    learner, optimizer = Learner(ours, factory), factory(theirs.parameters(), fused=True)
    for step in range(6):
        gradients = [torch.randn(2, 3), None if step == 3 else torch.randn(2)]
        learner.set_rate(0.5**step)
        learner.apply(gradients)
        theirs.weight.grad, theirs.bias.grad = gradients
        optimizer.param_groups[0]["lr"] = 0.1 * 0.5**step
        optimizer.step()
    assert learner._direct is not None
    assert_same_weights(ours, theirs, exact=True)


def test_an_optimiser_hook_added_after_the_first_step_runs():
    learner, calls = Learner(nn.Linear(1, 1, bias=False), torch.optim.Adam), []
    learner.apply([torch.ones(1, 1)])
    learner.optimizer.register_step_post_hook(lambda *_: calls.append(1))
    learner.apply([torch.ones(1, 1)])
    assert calls == [1]


class Slowing(torch.optim.SGD):
    """Keeps state in its groups, as several libraries' optimisers do."""

    def step(self):
        for group in self.param_groups:
            group["momentum"] *= 0.5
        super().step()


def test_state_in_an_optimisers_groups_is_resumed():
    first, second = (Learner(nn.Linear(1, 1, bias=False), partial(Slowing, momentum=0.8)) for _ in range(2))
    first.apply([torch.ones(1, 1)])
    second.load_state_dict(first.state_dict())
    assert second.optimizer.param_groups[0]["momentum"] == 0.4
