from functools import partial

import pytest
import torch
import torch.nn.functional as F

import sg
from sg.injection.loss_scale import LossScale
from tests.injection.reference import assert_same, batch, by_hand, decoupled, gradients, step

CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 3.0, 0.7])


def classes(size):
    return torch.arange(size) % 4


def some_ignored(size):
    return classes(size).masked_fill(torch.arange(size) % 3 == 1, -100)


def soft(size):
    return torch.randn(size, 4).softmax(1)


def real(size):
    return 3 * torch.randn(size, 4)


def binary(size):
    return torch.randint(2, (size, 4)).float()


def focal(output, labels, reduction="mean"):
    each = F.cross_entropy(output, labels, reduction="none")
    return getattr(torch, reduction)((1 - (-each).exp()) ** 2 * each)


PLAIN = {
    "cross-entropy": (F.cross_entropy, classes),
    "smoothed": (partial(F.cross_entropy, label_smoothing=0.1), classes),
    "ignored": (F.cross_entropy, some_ignored),
    "soft": (F.cross_entropy, soft),
    "mse": (F.mse_loss, real),
    "mse of 0 and 1": (F.mse_loss, binary),
    "bce": (F.binary_cross_entropy_with_logits, binary),
    "nll": (F.nll_loss, classes),
}
KNOWN = PLAIN | {
    "weighted": (partial(F.cross_entropy, weight=CLASS_WEIGHTS), classes),
    "weighted nll": (partial(F.nll_loss, weight=CLASS_WEIGHTS), classes),
}
UNKNOWN = {
    "focal": (focal, classes),
    "hinge": (F.multi_margin_loss, classes),
    "huber": (F.huber_loss, real),
    "l1": (F.l1_loss, real),
}
EVERY = KNOWN | UNKNOWN


def case(name, size=12):
    loss, make = EVERY[name]
    y = make(size)
    net = decoupled(num_classes=None, regression=True) if y.is_floating_point() else decoupled()
    return net, torch.randn(size, 5), y, loss


def times(factor, loss):
    return lambda output, labels: factor * loss(output, labels)


def read(output, labels, loss, reader=None):
    output = output.clone().requires_grad_()
    reading = (reader or LossScale()).watch(output, labels)
    loss(output).backward()
    return reading.take()


@pytest.mark.parametrize("name", KNOWN)
@pytest.mark.parametrize("factor", [1.0, 1000.0])
def test_a_known_loss_gives_the_reference_step_at_each_batch_size(name, factor):
    net, x, y, loss = case(name)
    for size in (12, 5, 1):
        scale = factor * size / (y[:size] != -100).sum().item() if name == "ignored" else factor
        arguments = net, x[:size], y[:size], times(factor, loss)
        assert_same(step(*arguments), by_hand(*arguments, scale=scale), 1e-4)


@pytest.mark.parametrize("name", EVERY)
@pytest.mark.parametrize("labelled", [True, False])
def test_all_gradients_follow_the_scale_and_the_reduction(name, labelled):
    net, x, y, loss = case(name)

    def run(loss):
        if labelled:
            return step(net, x, y, loss)
        return step(decoupled(num_classes=None), x, None, lambda output, _: loss(output, y))

    summed = partial(loss, reduction="sum")
    output = torch.randn(12, 4)
    results = []
    for variant, factor in [
        (loss, 1),
        (times(1e-3, loss), 1e-3),
        (summed, summed(output, y) / loss(output, y)),
    ]:
        torch.manual_seed(1)
        results.append([None if each is None else each / factor for each in run(variant)])
    assert_same(results[1], results[0], 1e-4)
    assert_same(results[2], results[0], 1e-4)


@pytest.mark.parametrize("name", EVERY)
def test_micro_batches_add_up_to_the_full_batch(name):
    net, x, y, loss = case(name)
    loss = times(1 / 12, partial(loss, reduction="sum"))
    # Other losses weigh each batch by its contents, unless the scale is stated.
    exact = name in PLAIN
    full = step(net, x, y, loss, loss_scale=None if exact else 1.0)
    net.zero_grad()
    for xs, ys in zip(x.split([7, 3, 2]), y.split([7, 3, 2]), strict=True):
        with net.conditioned_on(ys, loss_scale=None if exact else len(xs) / 12):
            loss(net(xs), ys).backward()
    assert_same(gradients(net), full, 1e-4)


@pytest.mark.parametrize("name", EVERY)
def test_grad_scaler_with_a_changing_scale_and_an_overflow(name):
    net, x, y, loss = case(name)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0, growth_interval=1)
    scales = []
    for overflow in (False, True, False, False):
        expected, before = step(net, x, y, loss), [each.clone() for each in net.parameters()]
        scales.append(scaler.get_scale())
        step(net, x, y, lambda *pair: scaler.scale(loss(*pair) * (torch.inf if overflow else 1)))  # noqa: B023
        scaler.step(optimizer)
        scaler.update()
        if overflow:
            assert all(map(torch.equal, before, net.parameters()))
            assert not net.model[0][0].weight.grad.isfinite().any()
        else:
            assert_same(gradients(net), expected, 1e-4)
    assert scales == [64, 128, 64, 128]


def test_float16_with_a_grad_scaler():
    net, (x, y) = decoupled(), batch()
    with torch.autocast("cpu", torch.float16), net.conditioned_on(y):
        loss = F.cross_entropy(net(x), y)
    torch.amp.GradScaler("cpu", init_scale=1024.0).scale(loss).backward()
    assert_same([each / 1024 for each in gradients(net)], by_hand(net, x, y), 0.01)


def test_a_negated_loss_is_climbed_while_the_predictors_still_learn():
    arguments = decoupled(), *batch(), times(-2, F.cross_entropy)
    assert_same(step(*arguments), by_hand(*arguments, scale=-2))


def test_a_loss_weighted_by_zero_moves_nothing():
    net, (x, y) = decoupled(), batch()
    step(net, x, y)
    assert not any(each.any() for each in step(net, x, y, times(0, F.cross_entropy)))


@pytest.mark.parametrize("name", KNOWN)
@pytest.mark.parametrize("spread", [0.03, 1.0, 30.0])
def test_no_known_loss_is_taken_for_another(name, spread):
    loss, make = KNOWN[name]
    y = make(24)
    found = read(spread * torch.randn(24, 4), y, lambda output: 7 * loss(output, y))
    assert found == pytest.approx(7 * (1.5 if name == "ignored" else 1), rel=1e-3)


def test_losses_of_probabilities():
    output, y, targets = soft(12), classes(12), binary(12)
    assert read(output, y, lambda p: F.nll_loss(p.log(), y)) == pytest.approx(1)
    assert read(output, targets, lambda p: F.binary_cross_entropy(p, targets)) == pytest.approx(1)


def test_a_saturated_huber_loss_does_not_jump_when_one_error_is_small():
    y, output = torch.zeros(16, 2), 50 + torch.randn(16, 2)
    saturated = read(output, y, lambda each: F.huber_loss(each, y))
    output[0, 0] = 0.5
    assert read(output, y, lambda each: F.huber_loss(each, y)) == pytest.approx(saturated, rel=0.05)


@pytest.mark.parametrize("loss", [F.mse_loss, F.binary_cross_entropy_with_logits])
def test_a_last_batch_of_one_number_is_read_like_those_before(loss):
    reader = LossScale()
    for y in (torch.tensor([0.0, 1.0, 1.0]), torch.ones(1)):
        assert read(torch.randn(len(y)), y, partial(loss, target=y), reader) == pytest.approx(1)


@pytest.mark.parametrize("labelled", [True, False])
def test_one_counted_token_among_many(labelled):
    y = torch.full((8, 200), -100)
    y[3, 78] = 5
    found = read(torch.randn(8, 200, 50), y if labelled else None, lambda each: F.cross_entropy(each.mT, y))
    assert found == pytest.approx(1600)


def test_the_output_that_the_loss_uses_is_the_one_read():
    net, (x, y) = decoupled(), batch()
    expected = by_hand(net, x, y, times(9, F.cross_entropy), scale=9)
    net.model[2].register_forward_hook(lambda module, inputs, logits: (logits.softmax(1), logits))
    assert_same(step(net, x, y, lambda output, y: 9 * F.cross_entropy(output[1], y)), expected)


def test_a_returned_parameter_is_no_loss_and_gathers_no_hooks():
    net, (x, y), spread = decoupled(num_classes=None), batch(), torch.zeros((), requires_grad=True)
    expected = step(net, x, y, focal)
    net.model[2].register_forward_hook(lambda module, inputs, logits: (logits, spread, spread.exp()))
    assert_same(step(net, x, y, lambda output, y: focal(output[0], y) + output[1] + 5 * output[2]), expected)
    assert not spread._backward_hooks


def test_an_output_that_is_a_view_may_be_changed_in_place():
    net, (x, y) = decoupled(), batch()
    net.model[2].register_forward_hook(lambda module, inputs, logits: logits.view(-1, 4))
    expected = step(net, x, y, lambda output, y: 9 * F.cross_entropy(output - 2, y))
    assert_same(step(net, x, y, lambda output, y: 9 * F.cross_entropy(output.sub_(2), y)), expected)


def test_a_loss_that_bypasses_the_output_is_refused():
    net, (x, y), hidden = decoupled(), batch(), []
    net.model[1].register_forward_hook(lambda module, inputs, output: hidden.append(output))
    with pytest.raises(sg.UsageError, match="loss_scale"):
        step(net, x, y, lambda output, y: hidden[0].sum())
