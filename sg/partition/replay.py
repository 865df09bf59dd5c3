"""Answers the calls of a forward pass from its log, so that its Python can run again without computing.

A stage that cannot resume a paused pass, because it is on another rank or the batch is an old one, runs the
model's `forward` from the start. Up to its cut each call is answered with the number that it first returned,
so that every branch goes the same way, or with a placeholder tensor of the same shape.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sg.errors import UsageError
from sg.partition.tensor_calls import RUN, Call, Number, rebuilt, values_read
from sg.randomness import generator_states

_DIVERGED = (
    "Run again up to this stage, the model's forward made other calls than it first did for this batch. On "
    "several ranks, and under a method that runs a stage again, its Python must repeat for one batch."
)


class Placeholders:
    """Tensors that share one block of NaNs, so that code which reads them unseen cannot pass for right."""

    def __init__(self) -> None:
        self._blocks: dict[tuple[torch.dtype, torch.device], Tensor] = {}

    def make(self, shape: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
        size, block = math.prod(shape), self._blocks.get((dtype, device))
        if block is None or len(block) < size:
            value = math.nan if dtype.is_floating_point else 0
            block = self._blocks[dtype, device] = torch.full([size], value, dtype=dtype, device=device)
        return block[:size].view(shape).detach()


class Replay:
    """A log, with the `values` of the tensors that were alive where it ends, and their `numbers` in it.

    Calls that carry no gradient may be missing or new, since a model fills a cache only on its first use.
    """

    def __init__(
        self,
        log: Sequence[Sequence[Any]],
        numbers: Mapping[str, Sequence[Number]],
        values: Mapping[str, Tensor],
        placeholders: Placeholders,
    ) -> None:
        self.log = [Call(*each) for each in log]
        self.key_of = {(call, index): key for key, every in numbers.items() for call, index in every}
        self.answers = WeakIdKeyDictionary()
        """The tensors that came from the log, each with whether it is a placeholder."""
        self._values, self._placeholders, self._next = values, placeholders, 0
        self._device = next((each.device for each in values.values() if not each.is_cpu), torch.device("cpu"))

    def answer(
        self, name: str, site: int, func: Callable[..., Any], args: Any, kwargs: Any
    ) -> tuple[Any, int | None]:
        """The call's result, and its position in the log if it has one."""
        position = self._find(name, site)
        if position is None:
            read = values_read(name, args, kwargs)
            if not any(each.requires_grad or each in self.answers for each in read):
                return self._computed(func, args, kwargs), None
        position = self.take(name) if position is None else position
        self._next, result, indices = position + 1, self.log[position].result, count()
        if result == RUN:
            return func(*args, **kwargs), position

        def tensor_for(
            shape: Any, dtype: torch.dtype, is_cpu: bool, requires_grad: bool, same: bool
        ) -> Tensor:
            number = position, next(indices)
            if same and list(args[0].shape) == shape:
                tensor = args[0]
            elif same:  # such as unsqueeze_
                tensor = args[0]
                tensor.data = self._tensor(number, shape, dtype, is_cpu)
            else:
                tensor = self._tensor(number, shape, dtype, is_cpu)
            return tensor.requires_grad_() if requires_grad and not tensor.requires_grad else tensor

        return rebuilt(result, tensor_for), position

    def take(self, name: str) -> int:
        """The position of the next call of that name, which must be in the log."""
        position = self._find(name, None)
        if position is None:
            raise UsageError(_DIVERGED)
        self._next = position + 1
        return position

    def _find(self, name: str, site: int | None) -> int | None:
        for position in range(self._next, len(self.log)):
            call = self.log[position]
            if call.name == name and (site in (None, call.site) or not call.optional):
                return position
            if not call.optional:
                break
        return None

    def _computed(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        before = generator_states(self._device)
        result = func(*args, **kwargs)
        if not all(map(torch.equal, before, generator_states(self._device))):
            raise UsageError(_DIVERGED)
        return result

    def _tensor(self, number: Number, shape: list[int], dtype: torch.dtype, is_cpu: bool) -> Tensor:
        """The real values where they were carried, since the model may keep the tensor for later batches."""
        value = self._values.get(self.key_of.get(number, ""))
        if value is not None and list(value.shape) == shape:
            tensor, is_placeholder = value.detach(), False
        else:
            device = torch.device("cpu") if is_cpu else self._device
            tensor, is_placeholder = self._placeholders.make(shape, dtype, device), True
        self.answers[tensor] = is_placeholder
        return tensor
