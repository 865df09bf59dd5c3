import copy
import gc
import pickle
import threading
import weakref
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import sg


def tenfold(module, grad_output):
    return tuple(None if each is None else 10 * each for each in grad_output)


def hooked(hook=tenfold):
    injector = sg.GradientInjector("middle")
    injector.register_full_backward_pre_hook(hook)
    return injector


@pytest.fixture
def x():
    return torch.tensor([-1.0, 2.0], requires_grad=True)


def test_hooks_fire_in_reverse_order_beside_in_place_relus(x):
    order = []
    a, b, c = (hooked(lambda module, grads, name=name: order.append(name)) for name in "abc")
    nn.Sequential(a, nn.ReLU(inplace=True), b, c, nn.ReLU(inplace=True))(x).sum().backward()
    assert order == ["c", "b", "a"]
    assert x.grad.tolist() == [0, 1]


def test_hooks_of_one_injector_chain_and_can_be_prepended(x):
    injector = hooked()
    injector.register_full_backward_pre_hook(lambda module, grads: (grads[0] + 1,), prepend=True)
    injector(x).sum().backward()
    assert x.grad.tolist() == [20, 20]


@pytest.mark.parametrize("view", [False, True])
def test_in_place_operations_on_both_sides(x, view):
    before = (x * 1).relu_()
    after = hooked()(before.view(1, 2) if view else before).mul_(3)
    after.sum().backward()
    assert x.grad.tolist() == [0, 30]


def test_a_skip_path_keeps_its_true_gradient(x):
    (hooked()(x) + x).sum().backward()
    assert x.grad.tolist() == [11, 11]


def test_a_removed_hook_does_not_fire_on_an_older_graph(x):
    injector = sg.GradientInjector()
    handle = injector.register_full_backward_pre_hook(tenfold)
    output = injector(x)
    handle.remove()
    output.sum().backward()
    assert x.grad.tolist() == [1, 1]


def cubed_by_a_reentrant_hook(x, wait=lambda: None):
    hidden = x**3

    def hook(module, grads):
        wait()
        (slope,) = torch.autograd.grad(hidden, x, torch.ones_like(hidden), retain_graph=True)
        return (grads[0] * slope / (3 * x.detach() ** 2) * 2,)

    # The hook doubles the gradient, which is the true derivative of this function.
    output = hooked(hook)(hidden)
    return output + output.detach()


def test_a_hook_may_differentiate_the_stage_before_it_again_and_again(x):
    output = cubed_by_a_reentrant_hook(x).sum()
    for _ in range(2):
        assert torch.autograd.grad(output, x, retain_graph=True)[0].tolist() == [6, 24]
    assert torch.autograd.gradcheck(cubed_by_a_reentrant_hook, x.double(), check_undefined_grad=False)


def test_two_threads_inside_one_hook_at_once(x):
    barrier = threading.Barrier(2, timeout=20)
    output = cubed_by_a_reentrant_hook(x, barrier.wait).sum()
    with ThreadPoolExecutor(2) as pool:
        found = pool.map(lambda _: torch.autograd.grad(output, x, retain_graph=True)[0].tolist(), range(2))
        assert list(found) == [[6, 24], [6, 24]]


def test_a_replacement_reaches_the_parameters():
    layer, inputs, replacement = nn.Linear(3, 2), torch.randn(4, 3), torch.randn(4, 2)
    hooked(lambda module, grads: (replacement,))(layer(inputs)).sum().backward()
    torch.testing.assert_close(layer.weight.grad, replacement.T @ inputs)


@pytest.mark.parametrize(
    "wrong",
    [torch.ones(2), (torch.ones(3, 2),), (torch.ones(2),) * 2, (1.0,), (torch.ones(2).long(),), []],
)
def test_a_wrong_replacement_names_the_cut(x, wrong):
    with pytest.raises(sg.UsageError, match="'middle'"):
        hooked(lambda module, grads: wrong)(x).sum().backward()


Pair = namedtuple("Pair", "first second")


@dataclass(frozen=True)
class Record:
    value: torch.Tensor


def test_nested_values_keep_their_types_and_masks_stay_constant(x):
    seen, mask = [], torch.ones(2)
    injector = hooked()
    injector.register_full_backward_pre_hook(lambda module, grads: seen.extend(grads))
    output = injector({"pair": Pair(x * 1, mask), "rest": [Record(x * 2), "text", (x * 3,)]})
    assert output["pair"].second is mask and output["rest"][1] == "text"
    (output["pair"].first + output["rest"][0].value).sum().backward()
    assert x.grad.tolist() == [30, 30]
    assert len(seen) == 3 and seen[2] is None


def test_fires_after_a_frozen_stage():
    seen = []
    (hooked(lambda module, grads: seen.append(grads[0].tolist()))(torch.ones(2)) * 3).sum().backward()
    assert seen == [[3, 3]]


def test_batches_in_flight_fire_once_each(x):
    injector = hooked()
    first, second = injector(x), injector(x * 2)
    assert torch.autograd.grad(first.sum(), x)[0].tolist() == [10, 10]
    assert torch.autograd.grad(second.sum(), x)[0].tolist() == [20, 20]


def test_eval_and_no_grad_pass_the_value_itself(x):
    with torch.no_grad():
        assert hooked()(x) is x
    assert hooked().eval()(x) is x


def test_second_derivatives_are_refused(x):
    with pytest.raises(sg.UsageError, match="create_graph"):
        torch.autograd.grad(hooked()(x).square().sum(), x, create_graph=True)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_has_hooks_of_its_own(x, duplicate):
    injector = sg.GradientInjector()
    with injector.register_full_backward_pre_hook(tenfold):
        twin = duplicate(injector)
    (twin(x) + injector(x)).sum().backward()
    assert x.grad.tolist() == [11, 11]


def test_the_graph_is_freed_without_the_collector(x):
    gc.disable()
    try:
        output = hooked()(x)
        node = weakref.ref(output.grad_fn)
        del output
        assert node() is None
    finally:
        gc.enable()
