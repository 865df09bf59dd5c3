"""Where PyTorch's defaults on CUDA would change a run's precision, or keep it from repeating."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sg.trees import map_tensors, tensors_in

_RNN_NAMES = ("lstm", "gru", "rnn_tanh", "rnn_relu")
# What nn.RNNBase calls, and what torch.export records in its place.
_RNN_CALLS = {
    call
    for name in _RNN_NAMES
    for call in (
        getattr(torch, name),
        getattr(torch.ops.aten, name).input,
        getattr(torch.ops.aten, name).data,
    )
}


class FullPrecisionRNNs(TorchFunctionMode):
    """Keeps RNNs out of autocast, which would give cuDNN float16 even when bfloat16 was asked for."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _RNN_CALLS:
            return func(*args, **kwargs or {})
        weight = tensors_in(args)[-1]

        def widened(tensor: Tensor) -> Tensor:
            return tensor.to(weight.dtype) if tensor.is_floating_point() else tensor

        with torch.autocast(weight.device.type, enabled=False):
            return func(*map_tensors(widened, args), **kwargs or {})


@contextmanager
def cuda_bf16_autocast() -> Iterator[None]:
    with torch.autocast("cuda", torch.bfloat16, cache_enabled=False), FullPrecisionRNNs():
        yield


@contextmanager
def repeatable_cudnn(device: torch.device, allow_tf32: bool) -> Iterator[None]:
    """Deterministic cuDNN kernels, chosen without timing. The process's own flags come back afterwards."""
    if device.type != "cuda":
        yield
        return
    cudnn: Any = torch.backends.cudnn
    # `cudnn.flags` reads `allow_tf32`, which raises in a program that has set an `fp32_precision`.
    before = cudnn.deterministic, cudnn.benchmark
    precisions = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    drops_tf32 = not allow_tf32 and "tf32" in precisions
    cudnn.deterministic, cudnn.benchmark = True, False
    if drops_tf32:
        cudnn.allow_tf32 = False
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before
        if drops_tf32:
            cudnn.allow_tf32 = True
            cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = precisions
