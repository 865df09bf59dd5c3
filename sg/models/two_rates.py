"""Two recurrent networks, of which the second ticks once for each report of the first."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from sg.errors import UsageError
from sg.models.staged import StagedModel, require_room, require_sizes
from sg.recurrent.network import run_core


class Fast(nn.Module):
    """Takes one input a step. After each `period` of them it makes a report, and sends a message."""

    def __init__(self, features: int, outputs: int, width: int, message: int, period: int) -> None:
        super().__init__()
        self.period = period
        self.encoder = nn.Sequential(nn.Linear(features, width), nn.LayerNorm(width), nn.ReLU())
        self.core = nn.LSTM(width, width, batch_first=True)
        self.message = nn.Linear(width, message)
        self.report = nn.Linear(width, outputs)

    def tick(self, inputs: Tensor, state: Any) -> tuple[Tensor, Tensor, Any]:
        outputs, state = run_core(self.core, self.encoder(inputs), state)
        return self.message(outputs[:, -1]), self.report(outputs[:, -1]), state

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        outputs = run_core(self.core, self.encoder(inputs))[0][:, self.period - 1 :: self.period]
        return self.message(outputs), self.report(outputs)


class Slow(nn.Module):
    """Takes one message a step, and adds its one report after those of the fast network."""

    def __init__(self, outputs: int, width: int, message: int) -> None:
        super().__init__()
        self.core = nn.LSTM(message, width, batch_first=True)
        self.report = nn.Linear(width, outputs)

    def forward(self, sent: tuple[Tensor, Tensor]) -> Tensor:
        messages, reports = sent
        own = self.report(run_core(self.core, messages)[0][:, -1])
        return torch.cat([reports, rearrange(own, "batch outputs -> batch 1 outputs")], dim=1)


class TwoRates(StagedModel):
    def __init__(
        self, input_shape: Sequence[int], num_outputs: int, width: int = 64, message: int = 16
    ) -> None:
        super().__init__()
        require_sizes(width=width, message=message, num_outputs=num_outputs)
        period = math.isqrt(input_shape[0])
        if len(input_shape) != 2 or period**2 != input_shape[0]:
            raise UsageError(
                "model=two_rates needs a square number of steps of features, as data=mnist_streams gives, "
                f"not shape {tuple(input_shape)}."
            )
        require_room(width * (input_shape[1] + 12 * width + 5 * message))
        self.fast = Fast(input_shape[1], num_outputs, width, message, period)
        self.slow = Slow(num_outputs, width, message)


def fast_error(output: Tensor, labels: Tensor) -> Tensor:
    """The share of the fast network's reports that are wrong, in per cent."""
    return 100 * (output.argmax(-1) != labels)[:, :-1].float().mean()


def slow_error(output: Tensor, labels: Tensor) -> Tensor:
    return 100 * (output.argmax(-1) != labels)[:, -1].float().mean()
