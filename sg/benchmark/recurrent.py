"""An LSTM that reads 28 rows in windows of 4, with one update for each window. A step is one batch."""

from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sg.benchmark.contenders import ENGINE, PEER, load_peer
from sg.benchmark.workload import EngineTrainer, Trainer, Workload
from sg.engine import Engine
from sg.losses import default_loss
from sg.methods import RecurrentDNI
from sg.models import RNN
from sg.predictors import MLP
from sg.recurrent import WindowEdge

WIDTH, ROW, WINDOW, CLASSES, TOKENS = 64, 28, 4, 10, 65
PREDICTOR = partial(MLP, hidden=WIDTH)


def recurrent_contenders(workload: Workload) -> dict[str, Trainer]:
    def engine(**settings: Any) -> Trainer:
        model = RNN(workload.case.input_shape, CLASSES, width=WIDTH).to(workload.device)
        method = RecurrentDNI(predictor=PREDICTOR, **settings)
        return EngineTrainer(Engine(model, [], example=workload.example, method=method), workload.batches())

    found = {
        ENGINE: engine(window=WINDOW),
        "WindowEdge": _own_loop(workload),
        "truncated BPTT": engine(window=WINDOW, synthetic=False),
        "full BPTT": engine(window=None),
    }
    if dni := load_peer():
        found[PEER] = _dni_pytorch(workload, dni)
    return found


def _network(workload: Workload) -> tuple[nn.Module, nn.Module, tuple[Tensor, Tensor]]:
    zeros = torch.zeros(1, workload.batch_size, WIDTH, device=workload.device)
    return nn.LSTM(ROW, WIDTH, batch_first=True), nn.Linear(WIDTH, CLASSES), (zeros, zeros.clone())


def _own_loop(workload: Workload) -> Trainer:
    lstm, head, initial = _network(workload)
    edge = WindowEdge(initial, batch_axis=1, num_classes=CLASSES, predictor=PREDICTOR)
    optimizer = torch.optim.Adam(
        nn.ModuleList([lstm, head, edge]).to(workload.device).parameters(), fused=True
    )

    def step(x: Tensor, y: Tensor) -> None:
        for index, window in enumerate(x[:, 0].split(WINDOW, dim=1), start=1):
            features, state = lstm(window, edge.enter(initial))
            if index * WINDOW < ROW:
                loss = edge.leave(state, upcoming=y)
            else:
                logits = head(features[:, -1])
                loss = edge.leave(state, F.cross_entropy(logits, y), logits, ends=True)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    return workload.looping(step)


def _dni_pytorch(workload: Workload, dni: Any) -> Trainer:
    lstm, head, initial = _network(workload)
    synthesizer = dni.BasicSynthesizer(2 * WIDTH, n_hidden=1, hidden_dim=WIDTH, context_dim=CLASSES)
    interface = dni.BackwardInterface(synthesizer)
    modules = nn.ModuleList([lstm, head, interface]).to(workload.device)
    optimizer = torch.optim.Adam(modules.parameters(), fused=True)

    def step(x: Tensor, y: Tensor) -> None:
        joined = torch.cat(initial, -1)[0]
        with dni.synthesizer_context(F.one_hot(y, CLASSES).float()):
            for index, window in enumerate(x[:, 0].split(WINDOW, dim=1), start=1):
                optimizer.zero_grad()
                joined = interface.make_trigger(joined.detach()) if index > 1 else joined
                features, state = lstm(window, tuple(half[None].contiguous() for half in joined.chunk(2, -1)))
                joined = torch.cat(state, -1)[0]
                if index * WINDOW < ROW:
                    interface.backward(joined)
                else:
                    F.cross_entropy(head(features[:, -1]), y).backward()
                optimizer.step()

    return workload.looping(step)


def text_contenders(workload: Workload) -> dict[str, Trainer]:
    """A label for each of 28 tokens, a state that goes on into the next batch, and no labels for the SG."""
    device, rows = workload.device, workload.batch_size
    text = torch.randint(TOKENS, (8, rows, ROW + 1), device=device)
    ends = torch.zeros(rows, ROW, dtype=torch.bool, device=device)
    batches = [((each[:, :-1], ends), each[:, 1:]) for each in text]

    def engine(**settings: Any) -> Trainer:
        method = RecurrentDNI(WINDOW, predictor=PREDICTOR, lookahead=0, **settings)
        model = RNN((ROW,), TOKENS, width=WIDTH).to(device)
        return EngineTrainer(Engine(model, [], example=batches[0], method=method), cycle(batches))

    found = {ENGINE: engine(), "truncated BPTT": engine(synthetic=False)}
    if dni := load_peer():
        found[PEER] = _dni_pytorch_on_text(cycle(batches), RNN((ROW,), TOKENS, width=WIDTH).to(device), dni)
    return found


def _dni_pytorch_on_text(batches: Iterator[Any], model: RNN, dni: Any) -> Trainer:
    joined = torch.cat(model.initial_state(len(next(batches)[1])), -1)[0]
    interface = dni.BackwardInterface(dni.BasicSynthesizer(2 * WIDTH, n_hidden=1, hidden_dim=WIDTH))
    optimizer = torch.optim.Adam(nn.ModuleList([model, interface]).to(joined.device).parameters(), fused=True)

    def train(steps: int) -> None:
        nonlocal joined
        for (x, _), y in islice(batches, steps):
            for window, labels in zip(x.split(WINDOW, dim=1), y.split(WINDOW, dim=1), strict=True):
                optimizer.zero_grad()
                halves = interface.make_trigger(joined.detach()).chunk(2, -1)
                features, state = model.unroll(window, tuple(half[None].contiguous() for half in halves))
                joined = torch.cat(state, -1)[0]
                with dni.defer_backward():
                    interface.backward(joined)
                    dni.backward(default_loss(model.read(features), labels))
                optimizer.step()

    return train
