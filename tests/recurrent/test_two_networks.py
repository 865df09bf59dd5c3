"""The fast and the slow network against a plainly written loop."""

import copy
import io
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from sg import Engine
from sg.methods import TwoNetworks
from sg.models import TwoRates


class Plain(nn.Module):
    def __init__(self, site):
        super().__init__()
        self.layer = nn.Linear(site.features, site.features)

    def forward(self, activation, labels):
        return self.layer(activation) + labels[:, None]


@pytest.fixture
def streams():
    return [(torch.randn(3, 4, 6).double(), torch.randint(5, (3, 3))) for _ in range(4)]


def engine_for(batch, arm, delay=0, executor="serial", **settings):
    torch.manual_seed(1)
    model, sgd = TwoRates((4, 6), 5, width=4, message=2).double(), partial(torch.optim.SGD, lr=0.1)
    method = TwoNetworks(arm, **settings)
    return Engine(
        model, ["fast"], example=batch, method=method, optimizer=sgd, delay=delay, executor=executor
    )


def descend(module, loss, factor=1.0):
    module.zero_grad()
    loss.backward()
    torch.optim.SGD(module.parameters(), lr=0.1 * factor).step()


def reference_step(model, predictor, arm, x, y):
    """Updates the model, and returns what the predictor will learn from."""
    if arm == "locked":
        return descend(model, F.cross_entropy(model(x).transpose(1, 2), y))
    fast, slow, state, messages = model.fast, model.slow, None, []
    for tick in range(2):
        _, (h, c) = fast.core(fast.encoder(x[:, 2 * tick : 2 * tick + 2]), state)
        message, state = fast.message(h[0]), (h.detach(), c.detach())
        loss = F.cross_entropy(fast.report(h[0]), y[:, tick], reduction="sum")
        if predictor:
            loss = loss + 0.5 * (predictor(message, y[:, 2]).detach() * message).sum()
        descend(fast, loss / 9)
        messages.append(message.detach())
    sent = torch.stack(messages, 1).requires_grad_()
    descend(slow, F.cross_entropy(slow.report(slow.core(sent)[0][:, -1]), y[:, 2], reduction="sum") / 9)
    return messages, y[:, 2], 9 * sent.grad


def fit(predictor, messages, labels, targets, factor):
    errors = [predictor(messages[tick], labels) - targets[:, tick] for tick in range(2)]
    descend(predictor, torch.cat(errors).square().sum(1).mean(), factor)


@pytest.mark.parametrize(("delay", "factor"), [(0, 1.0), (1, 1.0), (1, 0.4)])
@pytest.mark.parametrize("arm", ["locked", "no_feedback", "dni"])
def test_matches_the_reference(streams, arm, delay, factor):
    engine = engine_for(streams[0], arm, delay, predictor=Plain, scale=0.5, predictor_lr_factor=factor)
    model = copy.deepcopy(engine.model)
    theirs = engine.stages[0].helpers["predictor"].module.members[0] if arm == "dni" else None
    predictor, examples = copy.deepcopy(theirs), []
    engine.run(streams)
    for step, (x, y) in enumerate(streams):
        examples.append(reference_step(model, predictor, arm, x, y))
        if predictor and step >= delay:
            fit(predictor, *examples[step - delay], factor)
    assert_close(engine.model.state_dict(), model.state_dict())
    if predictor:
        assert_close(theirs.state_dict(), predictor.state_dict())


@pytest.mark.parametrize("arm", ["no_feedback", "dni"])
def test_threads_and_a_restart_with_messages_in_flight_change_nothing(streams, arm):
    whole, first, second = (engine_for(streams[0], arm, 1, each) for each in ("serial", "threads", "threads"))
    with whole, first, second:
        whole.run(streams)
        first.run(streams[:2])
        torch.save(first.state_dict(), saved := io.BytesIO())
        second.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
        second.run(streams[2:])
    assert_close(second.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
