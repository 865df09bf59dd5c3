"""Counts the floating-point operations in matrix products and convolutions."""

from typing import Any

from torch.utils.flop_counter import flop_registry

from sg.torch_internals import TorchDispatchMode


class OperationCounter(TorchDispatchMode):
    """With the formulas of PyTorch's FlopCounterMode, whose hooks fail on `autograd.grad` and `no_grad`."""

    total = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if formula := flop_registry.get(function.overloadpacket):
            self.total += formula(*args, **(kwargs or {}), out_val=result)
        return result
