"""WindowEdge in a user's own loop."""

import gc
import re
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from sg import UsageError
from sg.predictors import Site
from sg.recurrent import Recurrent, WindowEdge, upcoming_targets
from sg.recurrent.predictors import UpcomingCritic

EDGES = [3, 6, 8]


def edge_for(model, **settings):
    state = model.initial_state(5)
    return WindowEdge(state, batch_axis=model.batch_axis, num_classes=3, lookahead=2, **settings)


def train(model, edge, batches, lr, inside=lambda loss, labels: loss, outside=lambda window: 1.0):
    """The summed loss is changed by `inside` before the edge sees it, and scaled by `outside` afterwards."""
    optimizer = torch.optim.SGD([*model.parameters(), *edge.parameters()], lr=lr)
    for (x, ends), y in batches:
        upcoming = upcoming_targets(y, EDGES, 2, ends)
        for index, span in enumerate(map(slice, [0, *EDGES], EDGES)):
            features, state = model.unroll(x[:, span], edge.enter(model.initial_state(5)), ends[:, span])
            logits = model.readout(features)
            loss = inside(F.cross_entropy(logits.transpose(1, 2), y[:, span], reduction="sum"), y)
            loss = edge.leave(state, loss, logits, upcoming=upcoming[index], ends=ends[:, span])
            optimizer.zero_grad()
            (loss * outside(index)).backward()
            for parameter in optimizer.param_groups[0]["params"]:
                if parameter.grad is not None:
                    parameter.grad /= outside(index)
            optimizer.step()
    return [*model.parameters(), *edge.predictors.parameters()]


@pytest.mark.parametrize(
    ("kind", "factor", "outside"),
    [("lstm", 1, lambda window: 1), ("nested", 300, lambda window: 2.0 ** (5 * window))],
)
def test_matches_the_reference_at_any_loss_scale(
    make_model, batches, plain, reference, kind, factor, outside
):
    model, settings = make_model(kind), {"scale": 0.5, "scale_target": False, "auxiliary": 0.05}
    edge = edge_for(model, predictor=plain, **settings)
    expected = reference(model, kind, edge.predictors)
    ours = train(model, edge, batches[:2], 0.2 / factor, lambda s, y: s * factor / (y >= 0).sum(), outside)
    for (x, ends), y in batches[:2]:
        expected.batch(x, y, ends, EDGES, 0.2, **settings)
    modules = (expected.model, *expected.predictors, expected.head)
    assert_close(ours, [parameter for module in modules for parameter in module.parameters()])


@pytest.mark.parametrize("loss", [F.mse_loss, F.binary_cross_entropy_with_logits])
def test_a_sum_and_a_mean_train_alike(loss):
    results = []
    for reduction, lr in (("mean", 0.1), ("sum", 0.1 / 18)):
        torch.manual_seed(0)
        gru, head = nn.GRU(2, 4).double(), nn.Linear(4, 1).double()
        initial = torch.zeros(1, 6, 4).double()
        edge = WindowEdge(initial, batch_axis=1)
        parameters = [*gru.parameters(), *head.parameters(), *edge.parameters()]
        optimizer = torch.optim.SGD(parameters, lr=lr)
        for x, y in zip(torch.randn(4, 3, 6, 2).double(), torch.rand(4, 3, 6, 1).double(), strict=True):
            features, state = gru(x, edge.enter(initial))
            output = head(features)
            optimizer.zero_grad()
            edge.leave(state, loss(output, y, reduction=reduction), output, y).backward()
            optimizer.step()
        assert edge.measures["sg_norm"] > 0
        results.append(parameters)
    assert_close(*results)


def test_a_saved_edge_goes_on_in_the_middle_of_an_episode(make_model, batches, tmp_path):
    whole, halves = make_model("nested"), make_model("nested")
    expected = train(whole, edge_for(whole), batches[:2], 0.01)
    train(halves, first := edge_for(halves), batches[:1], 0.01)
    torch.save(first.state_dict(), tmp_path / "edge.pt")
    second = edge_for(halves, seed=1)
    second.load_state_dict(torch.load(tmp_path / "edge.pt", weights_only=True))
    assert_close(train(halves, second, batches[1:2], 0.01), expected, rtol=0, atol=0)


def test_no_window_outlives_the_next():
    cell, initial, states = nn.GRUCell(2, 4), torch.zeros(3, 4), []
    edge = WindowEdge(initial, batch_axis=0, auxiliary=1.0)
    gc.disable()
    try:
        for _ in range(4):
            state = cell(torch.ones(3, 2), edge.enter(initial))
            edge.leave(state, state.sum(), term_weight=1.0).backward()
            states.append(weakref.ref(edge.carried["state"][0]))
        assert [each() is None for each in states] == [True, True, True, False]
    finally:
        gc.enable()


@pytest.mark.parametrize("hidden", [0, 7])
def test_the_critic_gives_the_gradient_of_its_cross_entropies(hidden):
    critic = UpcomingCritic(Site("state", (4, 5), regression_width=6), slots=2, hidden=hidden)
    state, labels = (
        torch.randn(4, 5, requires_grad=True),
        torch.tensor([[0, 2], [1, -100], [-100, -100], [2, 2]]),
    )
    logits = (critic.direct(state) + (critic.outer(critic.inner(state).relu()) if hidden else 0)).view(
        4, 2, 3
    )
    losses = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none").sum(1)
    code = F.one_hot(labels.clamp_min(0), 3) * (labels >= 0)[..., None]
    expected = torch.autograd.grad(losses.sum(), state)[0], losses
    assert_close(critic(state, code.flatten(1).float()), expected)


def test_mistakes_are_named():
    zeros = torch.zeros(1, 3, 4)
    with pytest.raises(UsageError, match="batch axis"):
        WindowEdge((zeros, torch.zeros(3, 4)), batch_axis=1)
    with pytest.raises(UsageError, match="batch_first=True"):
        Recurrent(nn.LSTM(2, 2), nn.Identity())
    edge = WindowEdge((zeros, 0), batch_axis=1, num_classes=3)
    state, upcoming = (zeros + nn.Parameter(torch.ones(4)), 0), torch.zeros(3).long()
    with pytest.raises(UsageError, match="Call enter"):
        edge.leave(state)
    for arguments, keywords, message in [
        (((state[0], 1),), {}, "change only in its tensors"),
        ((state, state[0].sum()), {}, "needs the `output`"),
        ((state,), {}, "`upcoming` must be"),
        ((state,), {"upcoming": upcoming + 3}, "below 3"),
        ((state,), {"ends": torch.zeros(3, 2)}, "`ends` must be"),
    ]:
        edge.enter((zeros, 0))
        with pytest.raises(UsageError, match=message):
            edge.leave(*arguments, **keywords)
    edge.enter((zeros, 0))
    edge.leave(state, upcoming=upcoming)
    with pytest.raises(UsageError, match="batch size changed"):
        edge.enter((zeros[:, :2], 0))


def test_going_round_the_edge_is_refused_and_a_loss_of_weight_zero_teaches_nothing():
    cell, initial = nn.GRUCell(2, 4), torch.zeros(3, 4)
    edge = WindowEdge(initial, batch_axis=0)
    for _ in range(2):
        state = cell(torch.ones(3, 2), edge.enter(initial))
        (0 * edge.leave(state, state.sum(), term_weight=1.0)).backward()
    assert all(parameter.grad.eq(0).all() for parameter in edge.parameters())
    state = cell(torch.ones(3, 2), edge.enter(initial))
    edge.leave(state, state.sum(), term_weight=1.0)
    with pytest.raises(UsageError, match=r"that leave\(\) returns"):
        state.sum().backward()


def test_the_example_in_the_docs_learns_what_truncation_cannot():
    page = (Path(__file__).parents[2] / "docs" / "recurrent.md").read_text(encoding="utf-8")
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    losses = []
    for code in (example, example.replace("num_classes=4", "predictor=None")):
        torch.manual_seed(0)
        exec(code, names := {})
        losses.append(names["loss"].item())
    assert losses[0] < 0.2 and losses[1] > 1
