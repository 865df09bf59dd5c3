"""A recurrent state of any nesting, seen as one row of numbers for each sequence."""

from collections.abc import Sequence
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from sg.errors import UsageError
from sg.trees import TensorSlots, map_tensors, tensors_in

BatchAxis = int | Sequence[int]


class Layout:
    """`batch_axis` is one axis for all the state's tensors, or one for each, in order."""

    def __init__(self, example: Any, batch_axis: BatchAxis) -> None:
        tensors = tensors_in(example)
        self.axes = [batch_axis] * len(tensors) if isinstance(batch_axis, int) else list(batch_axis)
        self.floats = [position for position, tensor in enumerate(tensors) if tensor.is_floating_point()]
        if not self.floats:
            raise UsageError("A recurrent state must hold a floating-point tensor.")
        pairs = list(zip(tensors, self.axes, strict=False))
        if (
            len(self.axes) != len(tensors)
            or not all(0 <= axis < tensor.ndim for tensor, axis in pairs)
            or len({tensor.shape[axis] for tensor, axis in pairs}) > 1
        ):
            raise UsageError(
                f"batch_axis={batch_axis} does not name a batch axis in each tensor of the state, whose "
                f"shapes are {[tuple(tensor.shape) for tensor in tensors]}."
            )
        self._skeleton = _skeleton(example)
        self._row_shapes = self._shapes_of_a_row(tensors)

    def checked(self, state: Any) -> list[Tensor]:
        """The state's tensors. Only they are carried over an edge, so nothing else may change."""
        tensors = tensors_in(state)
        if _skeleton(state) != self._skeleton:
            raise UsageError(
                "The state must keep the nesting of the initial state, and change only in its tensors: "
                f"expected {self._skeleton}, but got {_skeleton(state)}."
            )
        if self._shapes_of_a_row(tensors) != self._row_shapes:
            raise UsageError(
                f"With batch_axis={self.axes}, one sequence's state had the shapes {self._row_shapes}, "
                f"but now has {self._shapes_of_a_row(tensors)}."
            )
        return tensors

    def rows(self, tensors: Sequence[Tensor]) -> Tensor:
        """(batch, features), from the floating-point tensors."""
        moved = [tensors[position].movedim(self.axes[position], 0) for position in self.floats]
        return torch.cat([tensor.reshape(len(tensor), -1) for tensor in moved], dim=1)

    def with_rows(self, tensors: Sequence[Tensor], rows: Tensor) -> list[Tensor]:
        """`tensors` with their floating-point numbers taken from `rows`."""
        result = list(tensors)
        widths = [torch.Size(self._row_shapes[position]).numel() for position in self.floats]
        for position, piece in zip(self.floats, rows.split(widths, dim=1), strict=True):
            piece = piece.reshape(len(rows), *self._row_shapes[position]).movedim(0, self.axes[position])
            result[position] = piece.to(tensors[position].dtype).contiguous()
        return result

    def reset(self, state: Any, ended: Tensor, initial: Any) -> Any:
        """`state`, but `initial` for the sequences that have `ended`."""
        chosen = [
            torch.where(
                rearrange(ended, "b -> " + "1 " * axis + "b" + " 1" * (old.ndim - axis - 1)), new, old
            )
            for old, new, axis in zip(tensors_in(state), tensors_in(initial), self.axes, strict=True)
        ]
        return nested_like(initial, chosen)

    def _shapes_of_a_row(self, tensors: Sequence[Tensor]) -> list[tuple[int, ...]]:
        return [
            (*tensor.shape[:axis], *tensor.shape[axis + 1 :])
            for tensor, axis in zip(tensors, self.axes, strict=True)
        ]


def nested_like(example: Any, tensors: Sequence[Tensor]) -> Any:
    return TensorSlots(example, range(len(tensors))).fill(tensors)


def _skeleton(state: Any) -> Any:
    """Dicts compare equal in any order, so each tensor leaves its position behind."""
    positions = iter(range(len(tensors_in(state))))
    return map_tensors(lambda _: f"tensor {next(positions)}", state)
