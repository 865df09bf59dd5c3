"""Copy and Repeat Copy: episodes that grow each time the network has mastered them."""

import math
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from sg.losses import IGNORED_LABEL

TASKS = ("copy", "repeat_copy")
BLANK, MARK, FIRST_SYMBOL = range(3)
SOLVED_BITS = 0.15
JUDGED_BATCHES = 10


@dataclass(frozen=True)
class Level:
    """Where a curriculum stands. `solved` counts the symbols in the longest answer that was mastered."""

    task: str
    length: int = 1
    repeats: int = 1
    solved: int = 0
    recent_bits: tuple[float, ...] = ()

    def episode(self, symbols: Tensor) -> tuple[Tensor, Tensor]:
        """Inputs: the symbols, a mark for each repeat, then blanks. Labels: the answer, during the blanks."""
        shown = symbols[:, : self.length]
        prompt = F.pad(shown, (0, self.repeats), value=MARK)
        answer = shown.repeat(1, self.repeats)
        if self.task == "repeat_copy":
            answer = F.pad(answer, (0, 1), value=MARK)
        inputs = torch.cat([prompt, torch.full_like(answer, BLANK)], dim=1)
        return inputs, F.pad(answer, (prompt.shape[1], 0), value=IGNORED_LABEL)

    def labels_in_each_step(self, symbols: Tensor) -> list[int]:
        shown = min(self.length, symbols.shape[1])
        answer = shown * self.repeats + (self.task == "repeat_copy")
        return [0] * (shown + self.repeats) + [len(symbols)] * answer

    def after(self, loss: float, longest: int) -> Self:
        """The level after a batch with this mean cross-entropy. It stays once its length is `longest`."""
        recent = (*self.recent_bits, loss / math.log(2))[-JUDGED_BATCHES:]
        if len(recent) < JUDGED_BATCHES or not fmean(recent) < SOLVED_BITS:
            return replace(self, recent_bits=recent)
        passed = replace(self, solved=self.length * self.repeats, recent_bits=())
        if self.task == "repeat_copy" and self.repeats < self.length:
            return replace(passed, repeats=self.repeats + 1)
        return replace(passed, length=min(self.length + 1, longest))
