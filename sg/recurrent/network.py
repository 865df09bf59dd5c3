"""A recurrent model that can be run one window at a time."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from sg.errors import UsageError
from sg.recurrent.layout import BatchAxis, Layout
from sg.trees import tensors_in


class Stepped(nn.Module):
    """Makes a core from `cell(input, state) -> state`. A step's output is the state's first tensor."""

    def __init__(self, cell: nn.Module) -> None:
        super().__init__()
        self.cell = cell
        self.batch_axis = getattr(cell, "batch_axis", 0)

    def initial_state(self, batch_size: int) -> Any:
        return _initial_state(self.cell, batch_size)

    def forward(self, inputs: Tensor, state: Any) -> tuple[Tensor, Any]:
        outputs = []
        for step in inputs.unbind(1):
            state = self.cell(step, state)
            outputs.append(tensors_in(state)[0])
        return torch.stack(outputs, dim=1), state


class Recurrent(nn.Module):
    """encoder, then core, then readout. The encoder and the readout treat each step on its own.

    The core is an nn.LSTM, GRU or RNN, or a module `core(inputs, state) -> (outputs, state)` with the batch
    first and a method `initial_state(batch_size)`. Without `every_step`, only the last step is read out.
    """

    def __init__(
        self,
        core: nn.Module,
        readout: nn.Module,
        encoder: nn.Module | None = None,
        *,
        every_step: bool = True,
        time_axis: int = 1,
    ) -> None:
        super().__init__()
        if isinstance(core, nn.RNNBase) and (core.bidirectional or not core.batch_first):
            raise UsageError(f"Make the {type(core).__name__} with batch_first=True, and one direction.")
        self.encoder = nn.Identity() if encoder is None else encoder
        self.core = Stepped(core) if isinstance(core, nn.RNNCellBase) else core
        self.readout = readout
        self.every_step, self.time_axis = every_step, time_axis
        self.batch_axis: BatchAxis = getattr(core, "batch_axis", int(isinstance(core, nn.RNNBase)))

    def initial_state(self, batch_size: int) -> Any:
        return _initial_state(self.core, batch_size)

    def forward(self, inputs: Tensor, ends: Tensor | None = None) -> Tensor:
        features, _ = self.unroll(inputs, self.initial_state(len(inputs)), ends)
        return self.read(features)

    def read(self, features: Tensor) -> Tensor:
        return self.readout(features if self.every_step else features[:, -1])

    def unroll(self, inputs: Tensor, state: Any, ends: Tensor | None = None) -> tuple[Tensor, Any]:
        """The core's outputs and last state. `ends`, (batch, steps), marks each episode's last step.

        The step after an end starts from the initial state. An end at the last step is left to the caller.
        """
        encoded = self.encoder(inputs)
        if ends is None:
            return run_core(self.core, encoded, state)
        if ends.dtype != torch.bool or ends.shape != encoded.shape[:2]:
            raise UsageError(
                f"`ends` must be booleans of shape {tuple(encoded.shape[:2])}, not {ends.dtype} of shape "
                f"{tuple(ends.shape)}."
            )
        inner = ends[:, :-1]
        # Asked first, since a CPU graph can follow a yes or no, and no other reading.
        restarts = (inner.any(0).nonzero().flatten() + 1).tolist() if inner.any() else []
        pieces = []
        for start, stop in pairwise([0, *restarts, ends.shape[1]]):
            if start:
                initial = self.initial_state(len(ends))
                layout = Layout(initial, self.batch_axis)
                layout.checked(state)
                state = layout.reset(state, ends[:, start - 1], initial)
            outputs, state = run_core(self.core, encoded[:, start:stop], state)
            pieces.append(outputs)
        return torch.cat(pieces, dim=1), state


def run_core(core: nn.Module, inputs: Tensor, state: Any = None) -> tuple[Tensor, Any]:
    """On a CPU an nn.LSTM keeps its own precision: under autocast it fails on some processors."""
    if isinstance(core, nn.LSTM) and inputs.is_cpu and torch.is_autocast_enabled("cpu"):
        with torch.autocast("cpu", enabled=False):
            return core(inputs.to(next(core.parameters()).dtype), state)
    return core(inputs, state)


def _initial_state(module: Any, batch_size: int) -> Any:
    if hasattr(module, "initial_state"):
        return module.initial_state(batch_size)
    if not isinstance(module, nn.RNNBase | nn.RNNCellBase):
        raise UsageError(f"{type(module).__name__} needs a method initial_state(batch_size).")
    rows = (module.num_layers, batch_size) if isinstance(module, nn.RNNBase) else (batch_size,)
    weight = next(module.parameters())
    hidden = weight.new_zeros(*rows, getattr(module, "proj_size", 0) or module.hidden_size)
    if isinstance(module, nn.LSTM | nn.LSTMCell):
        return hidden, weight.new_zeros(*rows, module.hidden_size)
    return hidden
