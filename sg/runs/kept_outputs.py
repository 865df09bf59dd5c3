"""A split's outputs and labels, kept so that a metric such as F1 can see them all at once."""

from collections.abc import Sequence
from typing import Any

import torch

from sg.replay.forms import form
from sg.trees import map_tensors, tensors_in, with_tensors

Scored = tuple[Any, Any]
"""A batch's output and labels."""
MAX_NUMBERS = 2**26


class KeptOutputs:
    """`batches` is empty if they are too large, or differ in more than their number of samples."""

    def __init__(self, wanted: bool) -> None:
        self.batches: list[Scored] = []
        self._wanted, self._numbers, self._form = wanted, 0, None

    def add(self, output: Any, labels: Any, samples: int) -> None:
        if not self._wanted:
            return
        tensors = tensors_in((output, labels))
        self._numbers += sum(each.numel() for each in tensors)
        self._wanted = self._numbers <= MAX_NUMBERS and all(each.shape[:1] == (samples,) for each in tensors)
        own: Any = form(map_tensors(lambda each: (each.dtype, *each.shape[1:]), (output, labels)))
        self._form = self._form or own
        self._wanted = self._wanted and own == self._form
        if self._wanted:
            self.batches.append(map_tensors(torch.clone, (output, labels)))
        else:
            self.batches = []


def joined(batches: Sequence[Scored]) -> Scored:
    """As one batch. Scalars keep the first one's value."""
    columns = zip(*map(tensors_in, batches), strict=True)
    return with_tensors(batches[0], (torch.cat(each) if each[0].ndim else each[0] for each in columns))
