"""Hooks on the engine's injectors, among CUDA graphs."""

import pytest

from sg import methods
from tests.streams.cases import assert_same_state, batches, build, plain
from tests.streams.simulated import SimulatedStreams

DATA = batches(24)


def clip(module, grad_output):
    return (grad_output[0].clamp(-0.01, 0.01),)


@pytest.mark.parametrize("method", [methods.DNI, methods.Backprop])
def test_a_pure_hook_is_captured_and_one_added_by_the_loader_acts_at_once(method):
    def trained(executor):
        engine = build(executor, plain, DATA, method=method())

        def loader():
            yield from DATA[:12]
            engine.injectors["1"].register_full_backward_pre_hook(clip)
            yield from DATA[12:]

        engine.run(loader())
        return engine

    executor = SimulatedStreams()
    assert_same_state(trained(executor), trained("serial"))
    assert executor.describe()["eager"] == {}


def test_a_hook_with_side_effects_is_always_called():
    executor, seen = SimulatedStreams(), []
    engine = build(executor, plain, DATA)
    engine.injectors["1"].register_full_backward_pre_hook(lambda _, grads: seen.append(grads[0].shape))
    engine.run(DATA)
    assert len(seen) == len(DATA)
    (reason,) = executor.describe()["eager"].values()
    assert "'seen'" in reason


def test_a_parameters_hook_and_a_new_rate_are_followed_after_the_capture():
    def halve(parameter):
        parameter.grad.mul_(0.5).add_(0.1)

    def trained(executor):
        engine = build(executor, plain, DATA)
        engine.run(DATA[:12])
        engine.stages[0].part.learner.parameters[0].register_post_accumulate_grad_hook(halve)
        engine.stages[1].part.learner.optimizer.param_groups[0]["lr"] = 0.25
        engine.run(DATA[12:])
        return engine

    assert_same_state(trained(SimulatedStreams()), trained("serial"))
