"""Real architectures train as in a plain loop, and alike on every executor."""

import gc
from functools import partial

import pytest
import torch

from sg import methods
from sg.engine.executors import Threads
from sg.partition.paused import portable
from sg.trees import detached, tensors_in
from tests.networks import assert_same_weights
from tests.partition.training import engine_of, plain_loop, trained, trained_with_a_restart
from tests.zoo import WIDTH, ZOO, specimen

DROPOUT = 0.1
RECOMPUTE = partial(methods.Delayed, recompute=True)
# A linear predictor needs labels that line up with its activation.
UNALIGNED = ("t5", "bart", "whisper", "unet", "dit")
DELAYED = {*UNALIGNED, *list(ZOO)[::3]}


@pytest.mark.parametrize("name", ZOO)
def test_backprop_equals_a_plain_loop(name, plain_draws):
    found, expected = (train(specimen(name, DROPOUT).double()) for train in (trained, plain_loop))
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=1e-10, atol=1e-12)


def weights(rank, name, decoupled, executor):
    if rank is not None:
        gc.freeze()
    method = methods.Backprop()
    if decoupled:
        method = methods.Delayed() if name in DELAYED else methods.DNI("linear")
    model = trained(
        specimen(name, DROPOUT), method, executor=executor, tied="freeze" if decoupled else "refuse"
    )
    return {key: each.numpy() for key, each in model.state_dict().items()}


@pytest.mark.parametrize("decoupled", [False, True], ids=["backprop", "decoupled"])
@pytest.mark.parametrize("name", ZOO)
@pytest.mark.sampled("decoupled")
def test_threads_and_two_ranks_equal_serial(name, decoupled, two_ranks):
    expected = weights(None, name, decoupled, "serial")
    on_ranks = two_ranks.call(weights, name, decoupled, "distributed")
    for found in (weights(None, name, decoupled, Threads(3)), *on_ranks):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["gemma3", "mixtral", "deberta-v3", "t5", "swin", "wav2vec2", "unet"])
def test_batches_that_wait_to_be_recomputed_survive_a_checkpoint(name):
    make = partial(specimen, name, DROPOUT)
    restarted = trained_with_a_restart(make, RECOMPUTE, tied="freeze")
    assert_same_weights(restarted.model, trained(make(), RECOMPUTE(), tied="freeze"), exact=True)


def checkpointed(name, reentrant=False):
    found = specimen(name, DROPOUT).double()
    found.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return found


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_gradient_checkpointing_changes_nothing(name, plain_draws):
    assert_same_weights(trained(checkpointed(name)), plain_loop(specimen(name, DROPOUT).double()))


def test_a_message_to_another_rank_has_no_cache_of_keys_and_values():
    llama = specimen("llama")
    assert llama.model.config.use_cache
    engine, (value, _) = engine_of(llama), llama.batches[1]
    with engine._split.installed():
        for stage in engine.stages[:2]:
            value = detached(stage.submodel.run(value, None, input_gradient=True).value)
    held, sent = ([*each["tensors"].values()] for each in (value, portable(value, stored=False)))
    cached = [sum(each.shape == (2, 1, 9, 8) for each in tensors) for tensors in (held, sent)]
    assert cached == [4, 0]
    assert sum(each.shape == (2, 9, WIDTH) for each in tensors_in(sent)) == 1
