import copy
import gc
import io
import multiprocessing
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import sg
from tests.injection.reference import assert_same, batch, by_hand, decoupled, gradients, step, three_stages


@pytest.mark.parametrize("mix", [0.0, 0.3, 1.0])
def test_training_follows_the_reference(mix):
    net = decoupled(backprop_mix=mix)
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
    for _ in range(3):
        x, y = batch()
        assert_same(step(net, x, y), by_hand(net, x, y, mix=mix))
        optimizer.step()


@pytest.mark.parametrize("predictor", ["linear", "mlp", "critic"])
def test_a_mix_of_one_is_backprop_so_no_predictor_loss_reaches_the_model(predictor):
    model, (x, y) = three_stages(), batch()
    F.cross_entropy(model(x), y).backward()
    expected = gradients(model)
    net = decoupled(model, predictor=predictor, backprop_mix=1)
    step(net, x, y)
    assert_same(gradients(model), expected, 0)
    assert any(each.any() for each in gradients(net.predictors))


def test_zero_grad_after_the_forward_pass():
    net, (x, y) = decoupled(), batch()
    step(net, *batch())
    with net.conditioned_on(y):
        loss = F.cross_entropy(net(x), y)
    net.zero_grad()
    loss.backward()
    assert_same(gradients(net), by_hand(net, x, y))


def test_batches_in_flight_keep_their_labels_even_from_a_reused_tensor():
    net, batches, shared, losses = decoupled(), [batch(), batch()], torch.zeros(12).long(), []
    for x, y in batches:
        with net.conditioned_on(shared.copy_(y)):
            losses.append(F.cross_entropy(net(x), y))
    for loss, (x, y) in zip(losses, batches, strict=True):
        assert_same(torch.autograd.grad(loss, list(net.parameters())), by_hand(net, x, y))


def test_two_backward_passes_of_one_graph_each_have_their_own_scale():
    net, (x, y) = decoupled(), batch()
    with net.conditioned_on(y):
        loss = F.cross_entropy(net(x), y)
    (0.25 * loss).backward(retain_graph=True)
    (0.75 * loss).backward()
    assert_same(gradients(net), by_hand(net, x, y))


def test_two_threads_do_not_share_labels():
    net, batches, barrier = decoupled(), [batch(), batch(5)], threading.Barrier(2, timeout=20)
    expected = [by_hand(net, *each) for each in batches]
    net.model[1].register_forward_pre_hook(lambda *_: (barrier.wait(), None)[1])

    def work(pair):
        with net.conditioned_on(pair[1]):
            return torch.autograd.grad(F.cross_entropy(net(pair[0]), pair[1]), list(net.parameters()))

    with ThreadPoolExecutor(2) as pool:
        for ours, theirs in zip(pool.map(work, batches), expected, strict=True):
            assert_same(ours, theirs)


def test_bfloat16_autocast():
    net, (x, y) = decoupled(), batch()
    with torch.autocast("cpu", torch.bfloat16), net.conditioned_on(y):
        loss = F.cross_entropy(net(x), y)
    loss.backward()
    assert_same(gradients(net), by_hand(net, x, y), 0.03)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-5), (torch.bfloat16, 0.05)])
def test_to(dtype, tolerance):
    net, (x, y) = decoupled(), batch()
    expected = by_hand(net, x, y)
    assert_same(step(net.to(dtype), x.to(dtype), y), expected, tolerance)


def checkpointed_forward(model, where, reentrant, x):
    run = partial(checkpoint, use_reentrant=reentrant)
    first, second, last = model
    if where == "each stage":
        return last(run(second, run(first, x)))
    return run(lambda x: last(second(first(x))), x)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("where", ["inside a stage", "each stage", "across the cuts", "whole model"])
def test_activation_checkpointing_with_two_batches_in_flight(where, reentrant):
    net, batches = decoupled(), [batch(), batch()]
    expected = [a + 3 * b for a, b in zip(*(by_hand(net, *each) for each in batches), strict=True)]
    if where == "inside a stage":
        net.model[1].forward = partial(checkpoint, net.model[1].forward, use_reentrant=reentrant)
    elif where != "whole model":
        net.model.forward = partial(checkpointed_forward, net.model, where, reentrant)

    def conditioned(x, y):
        with net.conditioned_on(y):
            return net(x)

    def loss(x, y):
        x.requires_grad_()
        if where != "whole model":
            return F.cross_entropy(conditioned(x, y), y)
        if reentrant:
            return F.cross_entropy(checkpoint(conditioned, x, y, use_reentrant=True), y)
        with net.conditioned_on(y):
            return F.cross_entropy(checkpoint(net, x, use_reentrant=False), y)

    (loss(*batches[0]) + 3 * loss(*batches[1])).backward()
    assert_same(gradients(net), expected)


def test_a_reentrant_checkpoint_that_leaves_the_labels_outside_is_refused():
    net, (x, y) = decoupled(), batch()
    with pytest.raises(sg.UsageError, match="conditioned_on"):
        step(net, x.requires_grad_(), y, forward=partial(checkpoint, net, use_reentrant=True))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_frozen_stage_that_is_thawed_later(checkpointing):
    model, (x, y) = three_stages(), batch()
    model[0].requires_grad_(False)
    net = decoupled(model)
    if checkpointing:
        model.forward = partial(checkpointed_forward, model, "across the cuts", False)
    assert_same(step(net, x, y), by_hand(net, x, y))
    model.requires_grad_(True)
    assert_same(step(net, x, y), by_hand(net, x, y))


# Dynamo reads .grad of each tensor that it wraps, and hides the warning unless warnings are errors.
@pytest.mark.filterwarnings("ignore:The .grad attribute")
@pytest.mark.parametrize("what", ["stages before", "stages after", "net"])
def test_compile(what):
    torch.compiler.reset()
    model = three_stages()
    plain = decoupled(copy.deepcopy(model))
    if what == "stages before":
        model = nn.Sequential(*(torch.compile(stage, backend="aot_eager") for stage in model))
    net = decoupled(model)
    for stage in model if what == "stages after" else ():
        stage.compile(backend="aot_eager")
    forward = torch.compile(net, backend="aot_eager") if what == "net" else net
    for mix in (0.0, 0.5):
        net.backprop_mix, (x, y) = mix, batch()
        assert_same(step(net, x, y, forward=forward), by_hand(plain, x, y, mix=mix))


def train_on_one_rank(rank, net, x, y, folder):
    dist.init_process_group(
        "gloo", (folder / "store").as_uri(), timeout=timedelta(seconds=60), world_size=2, rank=rank
    )
    parallel = nn.parallel.DistributedDataParallel(net)
    for _ in range(2):
        found = step(net, x.chunk(2)[rank], y.chunk(2)[rank], forward=parallel)
    torch.save(found, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.skipif(not torch.distributed.is_gloo_available(), reason="needs gloo")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_two_data_parallel_ranks_equal_the_full_batch(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    net, (x, y) = decoupled(), batch()
    fork = multiprocessing.get_context("fork")
    ranks = [
        fork.Process(target=train_on_one_rank, args=(k, net, x, y, tmp_path), daemon=True) for k in (0, 1)
    ]
    for process in ranks:
        process.start()
    for rank, process in enumerate(ranks):
        process.join(90)
        assert_same(torch.load(tmp_path / f"{rank}.pt"), by_hand(net, x, y))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_trains_apart_from_the_original(duplicate):
    net, (x, y) = decoupled(predictor="auto"), batch()
    expected = step(net, x, y)
    net.zero_grad()
    twin = duplicate(net)
    assert_same(step(twin, x, y), expected, 0)
    assert all(each is None for each in gradients(net))
    twin.remove()
    assert_same(step(net, x, y), expected, 0)


def test_saved_predictors_give_the_same_step():
    net, other, (x, y), file = decoupled(), decoupled(seed=1), batch(), io.BytesIO()
    torch.save([net.model.state_dict(), net.predictors.state_dict()], file)
    model, predictors = torch.load(io.BytesIO(file.getvalue()))
    other.model.load_state_dict(model)
    assert not step(other, x, y)[0].equal(step(net, x, y)[0])
    other.predictors.load_state_dict(predictors)
    assert_same(step(other, x, y), step(net, x, y), 0)


@pytest.mark.parametrize("leave", [lambda net: net.eval(), lambda net: net.model.eval(), sg.Decoupled.remove])
def test_eval_and_remove_give_the_plain_model(leave):
    plain, (x, y) = three_stages(), batch()
    F.cross_entropy(plain(x), y).backward()
    net = decoupled(copy.deepcopy(plain))
    assert list(net.model.state_dict()) == list(plain.state_dict())
    leave(net)
    net.zero_grad()
    assert net(x).equal(plain(x))
    F.cross_entropy(net(x), y).backward()
    assert_same(gradients(net.model), gradients(plain), 0)


def test_a_model_is_decoupled_once_at_a_time():
    net = decoupled()
    decoupled(net.remove())
    net.remove()
    with pytest.raises(sg.UsageError, match="already"):
        decoupled(net.model)


def test_missing_labels_and_calls_past_the_model_are_refused():
    net, (x, y) = decoupled(), batch()
    with pytest.raises(sg.UsageError, match="conditioned_on"):
        net(x)
    with pytest.raises(sg.LeakError, match="outside a forward pass"):
        step(net, x, y, forward=net.model.forward)
    assert_same(step(net, x, y), by_hand(net, x, y))


@pytest.mark.parametrize("backward", [True, False])
def test_activations_are_freed_without_the_collector(backward):
    net, (x, y), storages = decoupled(predictor="auto"), batch(), []
    for stage in net.model:
        stage.register_forward_hook(
            lambda module, inputs, output: storages.append(StorageWeakRef(output.untyped_storage())),
            prepend=True,
        )
    gc.disable()
    try:
        with net.conditioned_on(y):
            loss = F.cross_entropy(net(x), y)
        if backward:
            loss.backward()
        else:
            del loss
        assert [each.expired() for each in storages] == [True] * 3
    finally:
        gc.enable()
