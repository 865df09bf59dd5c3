"""Small recurrent cells, and recurrent DNI written out step by step with nothing from sg."""

import copy
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

Pair = namedtuple("Pair", "slow steps")
BATCH, STEPS, INPUTS, WIDTH, CLASSES = 5, 8, 3, 4, 3


class NestedCell(nn.Module):
    """A user's cell: a nested state with an integer in it, which starts from learned, non-zero values."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(INPUTS + WIDTH + 2, WIDTH)
        self.start = nn.Parameter(torch.randn(WIDTH))

    def initial_state(self, batch_size):
        slow = self.start.new_ones(batch_size, 2, 1)
        return {"fast": self.start.expand(batch_size, -1), "rest": Pair(slow, torch.zeros(batch_size).long())}

    def forward(self, x, state):
        slow, steps = state["rest"]
        fast = torch.tanh(self.mix(torch.cat([x, state["fast"], slow[:, :, 0]], 1)) + 0.1 * steps[:, None])
        return {"fast": fast, "rest": Pair(0.8 * slow + fast[:, :2, None], steps + 1)}


class Plain(nn.Module):
    """A predictor simple enough for the reference to run: linear in the state and the upcoming labels."""

    def __init__(self, site):
        super().__init__()
        self.layer = nn.Linear(site.features + site.regression_width, site.features)

    def forward(self, activation, labels):
        return self.layer(torch.cat([activation, labels], 1))


class Reference:
    """One sequence and one step at a time, with SGD. A state is one flat vector and a step count."""

    def __init__(self, model, kind, predictors, auxiliary_head=None):
        self.model, self.kind = copy.deepcopy(model), kind
        self.predictors, self.head = copy.deepcopy(predictors), copy.deepcopy(auxiliary_head)
        self.carried = [None] * BATCH

    def start(self):
        if self.kind == "nested":
            return torch.cat([self.model.core.cell.start, torch.ones(2)]), 0
        return torch.zeros({"lstm": 4, "gru": 1, "lstm_cell": 2}[self.kind] * WIDTH, dtype=torch.float64), 0

    def step(self, x, flat, count):
        core = self.model.core
        if self.kind == "lstm":
            output, (h, c) = core(x[None], tuple(flat.view(2, 2, WIDTH)))
            return output[0], torch.cat([h.flatten(), c.flatten()])
        if self.kind == "gru":
            output, h = core(x[None], flat[None])
            return output[0], h[0]
        if self.kind == "lstm_cell":
            h, c = core.cell(x, tuple(flat.view(2, WIDTH)))
            return h, torch.cat([h, c])
        fast = torch.tanh(core.cell.mix(torch.cat([x, flat])) + 0.1 * torch.tensor(count))
        return fast, torch.cat([fast, 0.8 * flat[WIDTH:] + fast[:2]])

    def told(self, labels, ends, stop, lookahead):
        code, slot = torch.zeros(lookahead, CLASSES, dtype=torch.float64), 0
        for step in range(stop, len(labels)):
            if ends[step - 1] or slot == lookahead:
                break
            if labels[step] >= 0:
                code[slot, labels[step]] = 1
                slot += 1
        return code.view(1, -1)

    def batch(
        self,
        x,
        y,
        ends,
        edges,
        lr,
        scale=1.0,
        scale_target=True,
        auxiliary=0.0,
        lookahead=2,
        predictor_lr_factor=1.0,
    ):
        weight = 1 / (y >= 0).sum().item()
        for index, (start, stop) in enumerate(zip([0, *edges], edges, strict=False)):
            objective = torch.zeros((), dtype=torch.float64, requires_grad=True)
            for row in range(BATCH):
                before = self.carried[row]
                flat, count = (before[0].clone().requires_grad_(), before[1]) if before else self.start()
                first, loss = flat, 0 * flat.sum()
                for step in range(start, stop):
                    output, flat = self.step(x[row, step], flat, count)
                    count += 1
                    if y[row, step] >= 0:
                        loss = loss + F.cross_entropy(self.model.readout(output), y[row, step])
                    if ends[row, step]:
                        flat, count = self.start()
                self.carried[row], future = None, 0.0
                if not ends[row, stop - 1]:
                    code = self.told(y[row], ends[row], stop, lookahead)
                    predictor = self.predictors and self.predictors[min(index, len(self.predictors) - 1)]
                    self.carried[row] = flat.detach(), count, code, predictor
                    if predictor:
                        synthetic = predictor(flat[None], code)[0].detach()
                        future = synthetic @ flat
                        if auxiliary and before and not ends[row, start:stop].any():
                            guess = self.head(first[None], before[2])[0]
                            loss = loss + auxiliary * (guess - synthetic).square().sum()
                objective = objective + loss + scale * future
                if before and before[3]:
                    wanted = loss + (scale if scale_target else 1) * future
                    (target,) = torch.autograd.grad(wanted, first, retain_graph=True)
                    objective = objective + (before[3](before[0][None], before[2])[0] - target).square().sum()
            self.descend(objective * weight, lr, predictor_lr_factor)

    def descend(self, objective, lr, predictor_lr_factor=1.0):
        modules = [self.model, *(self.predictors or ()), *([self.head] if self.head else ())]
        parameters = [parameter for module in modules for parameter in module.parameters()]
        gradients = torch.autograd.grad(objective, parameters, allow_unused=True)
        own = set(self.model.parameters())
        with torch.no_grad():
            for parameter, gradient in zip(parameters, gradients, strict=True):
                if gradient is not None:
                    parameter -= lr * (1 if parameter in own else predictor_lr_factor) * gradient


@pytest.fixture
def make_model():
    from sg.recurrent import Recurrent, Stepped

    def make(kind, dropout=0.0):
        torch.manual_seed(1)
        core = {
            "lstm": lambda: nn.LSTM(INPUTS, WIDTH, 2, batch_first=True, dropout=dropout),
            "gru": lambda: nn.GRU(INPUTS, WIDTH, batch_first=True),
            "lstm_cell": lambda: nn.LSTMCell(INPUTS, WIDTH),
            "nested": lambda: Stepped(NestedCell()),
        }[kind]()
        return Recurrent(core, nn.Linear(WIDTH, CLASSES)).double()

    return make


@pytest.fixture
def batches():
    """((inputs, ends), labels): some steps have no label, and episodes end inside windows and on edges."""
    generator = torch.Generator().manual_seed(2)
    made = []
    for _ in range(4):
        x = torch.randn(BATCH, STEPS, INPUTS, generator=generator, dtype=torch.float64)
        y = torch.randint(CLASSES, (BATCH, STEPS), generator=generator)
        y[torch.rand(y.shape, generator=generator) < 0.3] = -100
        ends = torch.zeros(BATCH, STEPS, dtype=torch.bool)
        ends[0, 1] = ends[1, 2] = ends[2, 4] = ends[2, 7] = ends[3, 5] = True
        made.append(((x, ends), y))
    made[1][1][:, 3:6] = -100
    return made


@pytest.fixture
def plain():
    return Plain


@pytest.fixture
def reference():
    def make(model, kind, predictors):
        if predictors is None:
            return Reference(model, kind, None)
        head = predictors.auxiliary and predictors.auxiliary.members[0]
        return Reference(model, kind, [each.members[0] for each in predictors.by_position], head)

    return make
