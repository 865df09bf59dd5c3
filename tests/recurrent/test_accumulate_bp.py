"""The traces, which go forward, against the λ-return, which is worked out backward."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sg
from sg.errors import UsageError
from sg.methods import AccumulateBP
from sg.recurrent import Recurrent

# So many steps that the traces are multiplied out on the way.
ROWS, STEPS, WIDTH, RATE, SCALE = 4, 14, 2, 0.05, 0.7


def reference_step(cell, readout, predictor, x, y, decay, discount):
    """`y` has a label or -100 for each step."""
    total, states = (y != -100).sum(), [torch.zeros(ROWS, 2 * WIDTH).double()]

    def step(time, state):
        h, c = cell(x[:, time], state.chunk(2, 1))
        return torch.cat([h, c], 1), F.cross_entropy(readout(h), y[:, time], reduction="sum")

    def synthetic(time):
        return predictor(states[time]).detach() * (time < STEPS)

    objective = 0
    for time in range(STEPS):
        state, loss = step(time, states[time])
        states.append(state.detach())
        objective += loss + SCALE * (synthetic(time + 1) * state).sum()
    target = 0
    for time in range(STEPS - 1, 0, -1):
        leaf = states[time].clone().requires_grad_()
        state, loss = step(time, leaf)
        later = discount * ((1 - decay) * synthetic(time + 1) + decay * target)
        (target,) = torch.autograd.grad(loss + (later * state).sum(), leaf)
        objective += (predictor(states[time]) - target).square().sum() / 2
    optimizer = torch.optim.SGD(nn.ModuleList([cell, readout, predictor]).parameters(), lr=RATE)
    optimizer.zero_grad()
    (objective / total).backward()
    optimizer.step()


@pytest.mark.parametrize("every_step", [False, True])
@pytest.mark.parametrize(("decay", "discount"), [(1.0, 1.0), (0.6, 0.9), (0.0, 0.9)])
def test_each_step_equals_the_reference(decay, discount, every_step):
    cell, readout = nn.LSTMCell(2, WIDTH).double(), nn.Linear(WIDTH, 3).double()
    model = Recurrent(copy.deepcopy(cell), copy.deepcopy(readout), every_step=every_step)
    predictor = nn.Linear(2 * WIDTH, 2 * WIDTH).double()
    nn.init.zeros_(predictor.weight), nn.init.zeros_(predictor.bias)
    batches = []
    for index in range(13):  # the last ones run from a CPU graph
        x, y = torch.randn(ROWS, STEPS, 2).double(), torch.randint(3, (ROWS, STEPS))
        if not every_step:
            y[:, :-1] = -100
        elif index == 2:
            y[:, 1] = y[0, 3] = -100
        reference_step(cell, readout, predictor, x, y, decay, discount)
        batches.append((x, y if every_step else y[:, -1].clone()))
    method, optimizer = AccumulateBP(decay, discount, SCALE), partial(torch.optim.SGD, lr=RATE)
    engine = sg.Engine(model, [], example=batches[0], method=method, optimizer=optimizer)
    engine.run(batches)
    found = [*model.parameters(), *engine.stages[0].helpers["predictor"].module.parameters()]
    torch.testing.assert_close(found, [*cell.parameters(), *readout.parameters(), *predictor.parameters()])
    assert predictor.weight.abs().max() > 1e-4


def test_traces_that_would_not_fit_are_refused():
    model = Recurrent(nn.LSTMCell(2, 256), nn.Linear(256, 3), every_step=False)
    with pytest.raises(UsageError, match="narrower network"):
        sg.Engine(model, [], example=(torch.randn(8, 2, 2), torch.zeros(8).long()), method=AccumulateBP())
