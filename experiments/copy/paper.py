"""Copy and Repeat Copy as Jaderberg et al. ran them, for a given time of one core.

Symbols are bit vectors, episodes follow each other in one stream, and windows run on across their ends.
"""

import argparse
import json
import math
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from sg.kernels import keep_freed_memory
from sg.predictors import Site
from sg.recurrent import Recurrent, WindowEdge
from sg.recurrent.curriculum import TASKS, Level

BITS = 8
START, REPEATS = BITS, BITS + 1  # input channels
END = BITS  # an output channel


def episodes(level: Level, count: int, batch: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Inputs and targets, (batch, steps, channels), then which steps have a target and which end an episode.

    An episode is a start mark, the symbols and the number of repeats, and then the answer and an end mark.
    """
    symbols = torch.randint(2, (batch, count, level.length, BITS)).float()
    prompt = level.length + 2
    steps = prompt + level.length * level.repeats + 1
    inputs, targets = torch.zeros(batch, count, steps, BITS + 2), torch.zeros(batch, count, steps, BITS + 1)
    inputs[:, :, 0, START] = 1
    inputs[:, :, 1 : prompt - 1, :BITS] = symbols
    inputs[:, :, prompt - 1, REPEATS] = 1 if level.task == "copy" else level.repeats / 10
    targets[:, :, prompt:-1, :BITS] = symbols.repeat(1, 1, level.repeats, 1)
    targets[:, :, -1, END] = 1
    inputs, targets = (
        rearrange(each, "b episode step c -> b (episode step) c") for each in (inputs, targets)
    )
    position = torch.arange(count * steps) % steps
    return inputs, targets, position >= prompt, (position == steps - 1).expand(batch, -1)


class FromOutput(nn.Module):
    """The paper's predictor. From the LSTM's output it predicts the gradient of the whole state."""

    def __init__(self, site: Site) -> None:
        super().__init__()
        self.width = site.features // 2
        self.hidden, self.last = nn.Linear(self.width, self.width), nn.Linear(self.width, site.features)
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)

    def forward(self, state: Tensor, labels: None) -> Tensor:
        return self.last(self.hidden(state[:, : self.width]).relu_())


def train(options: argparse.Namespace) -> dict[str, Any]:
    torch.manual_seed(options.seed)
    batch, window = options.batch, options.window
    model = Recurrent(nn.LSTM(BITS + 2, options.width, batch_first=True), nn.Linear(options.width, BITS + 1))
    edge = WindowEdge(
        model.initial_state(batch),
        batch_axis=model.batch_axis,
        predictor=FromOutput if options.method == "dni" else None,
        scale=options.scale,
        scale_target=options.scale_target,
        auxiliary=options.auxiliary,
        seed=options.seed,
    )
    optimizer = torch.optim.Adam([*model.parameters(), *edge.parameters()], options.lr, fused=True)
    level, windows, solved, began = Level(options.task), 0, [], time.process_time()
    while True:
        # As many episodes as a window has steps, so that no window is cut short.
        inputs, targets, answering, ends = episodes(level, window, batch)
        nats = 0.0
        for start in range(0, len(answering), window):
            steps = slice(start, start + window)
            state = edge.enter(model.initial_state(batch))
            features, state = model.unroll(inputs[:, steps], state, ends[:, steps])
            loss = None
            if (asked := answering[steps]).any():
                logits, wanted = model.read(features[:, asked]), targets[:, steps][:, asked]
                loss = F.binary_cross_entropy_with_logits(logits, wanted, reduction="sum") / batch
                nats += loss.item()
            total = edge.leave(state, loss, ends=ends[:, steps], term_weight=1 / batch)
            if loss is not None or options.method == "dni":
                optimizer.zero_grad()
                total.backward()
                optimizer.step()
            windows += 1
        nats /= int(answering.sum()) * (BITS + 1)
        before, level = level, level.after(nats, options.longest)
        now = {
            "solved_length": level.solved,
            "windows": windows,
            "minutes": (time.process_time() - began) / 60,
        }
        if level.solved != before.solved:
            solved.append(now)
            print(now, flush=True)
        if now["minutes"] >= options.minutes or level.solved >= options.longest:
            return {"solved": solved, "end": now | {"bits": nats / math.log(2)}}


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("method", choices=("bptt", "dni"))
    parser.add_argument("out", type=Path, help="a JSON file for the settings and each level's time")
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--window", type=int, default=3)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--lr", type=float, default=7e-5)
    parser.add_argument("--scale", type=float, default=0.1, help="of the SG, where the LSTM takes it")
    parser.add_argument("--scale-target", action="store_true", help="and in the predictor's target too")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--auxiliary", type=float, default=0, help="1 gives the paper's DNI+Aux")
    parser.add_argument("--longest", type=int, default=1000, help="stop once this length is solved")
    return parser


def main() -> None:
    options = parser().parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()
    settings = {name: value for name, value in vars(options).items() if name != "out"}
    result = {"version": 1, "settings": settings, **train(options)}
    options.out.write_text(json.dumps(result, indent=1) + "\n")
    print(result["end"])


if __name__ == "__main__":
    main()
