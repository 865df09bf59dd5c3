import numpy as np
import pytest
import torch
from torch import nn

import sg
from sg.models import GPT
from sg.partition.deferral import allocate, is_placeholder, pending
from sg.randomness import seeded_globals
from tests.networks import assert_same_weights, batches, network

CPU = torch.device("cpu")


class Habits(nn.Module):
    """Ways to make a weight other than to allocate and fill it."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 6, padding_idx=0)
        self.copied = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(6, 2, 8), 2, enable_nested_tensor=False
        )
        self.drawn = nn.Parameter(torch.randn(4, 6).T * 0.1)
        self.truncated, self.orthogonal, self.scaled, self.viewed = (nn.Linear(6, 6) for _ in range(4))
        nn.init.trunc_normal_(self.truncated.weight, a=-1, b=1)
        nn.init.orthogonal_(self.orthogonal.weight)
        self.scaled.weight.data.mul_(0.5).add_(self.table.weight[:6])
        self.register_buffer("norm", self.scaled.weight.detach().norm())
        self.view = self.viewed.weight.detach()[0]
        self.normed = nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 3))
        self.recurrent = nn.LSTM(6, 6)
        self.head = nn.Linear(6, 9)
        self.head.weight = self.table.weight
        self.noise = torch.rand(3)


@pytest.mark.parametrize("build", [Habits, lambda: GPT((8,), 11, 2, 8, 2), lambda: Habits().double()])
def test_any_choice_of_weights_gets_the_values_of_a_plain_construction(build):
    with seeded_globals(3, "model"):
        plain = build()
    model = sg.deferred(build, seed=3)
    weights = pending(model)
    assert len(weights) >= 10 and all(each.untyped_storage().nbytes() <= 8 for each in weights)
    for part in (weights[1::3], weights[2::3], weights[::3]):
        assert all(each.isnan().all() for each in part)
        allocate(part, CPU)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0, check_stride=True)
    for name in ("noise", "view"):
        assert not hasattr(plain, name) or getattr(model, name).equal(getattr(plain, name))
    assert not any(map(is_placeholder, model.parameters()))


def derived():
    """Values that come from other matrices, some of a model that is dropped."""
    old, model = (nn.Sequential(*(nn.Linear(3, 3) for _ in range(6))) for _ in range(2))
    model[0].load_state_dict(old[0].state_dict())
    model[1].weight.data.copy_(model[0].weight.data)
    model[2].weight.data = old[1].weight.data
    model.register_buffer("kept", old[2].weight.data)
    model.register_buffer("mask", torch.from_numpy(model[3].weight.detach().numpy() > 0))
    model[3].bias.data = torch.tensor(model[4].weight.tolist()[0])
    model[4].bias.data = torch.tensor(np.asarray(model[5].weight.data).sum(0))
    return model


def test_values_that_come_from_other_matrices_are_those_of_a_plain_construction():
    with seeded_globals(0, "model"):
        plain = derived()
    model = sg.deferred(derived)
    assert len(pending(model)) == 6
    for weight in pending(model):
        allocate([weight], CPU)
    assert_same_weights(model, plain, exact=True)


def test_a_loaded_weight_is_read_only_if_it_is_wanted():
    reads = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            reads.append(args[1].shape)
            return args[0].fill_(7)

    stored = {
        "0.weight": torch.ones(3, 2).as_subclass(Watched),
        "1.weight": torch.ones(4, 3).as_subclass(Watched),
    }

    def build():
        model = nn.Sequential(nn.Linear(2, 3, bias=False), nn.Linear(3, 4, bias=False))
        model.load_state_dict(stored)
        return model

    model = sg.deferred(build)
    allocate([model[1].weight], CPU)
    assert reads == [(4, 3)] and (model[1].weight == 7).all()


def test_one_process_trains_a_deferred_model_like_a_plain_one():
    data = batches(3)
    plain, late = (
        sg.Engine(each, example=data[0], executor="serial") for each in (network(), sg.deferred(network))
    )
    assert late.run(data) == plain.run(data)
    assert_same_weights(late.model, plain.model, exact=True)


@pytest.mark.parametrize(
    "edit", [lambda model: model.float(), lambda model: nn.init.zeros_(model[-1].weight)]
)
def test_an_edit_that_would_be_lost_is_refused(edit):
    model = sg.deferred(network)
    edit(model)
    with pytest.raises(sg.UsageError, match="inside the function"):
        sg.Engine(model, example=batches(1)[0])


def test_a_function_that_builds_another_model_each_time_is_refused():
    widths = iter(range(3, 9))
    model = sg.deferred(lambda: nn.Linear(5, next(widths)))
    with pytest.raises(sg.UsageError, match="same model each time"):
        allocate(pending(model), CPU)
