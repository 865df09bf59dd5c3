"""Chooses the CPU's matrix-product library by measuring. On some AMD processors oneDNN is twice as fast."""

import ctypes
import hashlib
import platform
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from filelock import FileLock
from platformdirs import user_cache_path
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sg import torch_internals
from sg.errors import UsageError, unknown
from sg.saved import saving_is_intercepted

KERNELS = ("auto", "default", "onednn")
# A clear win only, so that noise cannot flip the choice between machines of one kind.
_MARGIN = 1.3
# Below this many multiply-adds, oneDNN's cost for each call outweighs its speed.
_SMALLEST_PRODUCT = 2**21


def resolve_kernels(choice: str, device: torch.device, precision: str) -> str:
    if choice not in KERNELS:
        raise unknown("kernels", choice, KERNELS)
    if choice == "onednn" and not torch.backends.mkldnn.is_available():
        raise UsageError("This build of PyTorch has no oneDNN. Use kernels=default.")
    if device.type != "cpu" or precision != "fp32" or torch_internals.ONEDNN.obstacle:
        return "default"
    return _remembered_choice() if choice == "auto" else choice


@cache
def _remembered_choice() -> str:
    """Measured once for each processor and PyTorch, because the two libraries round differently."""
    identity = hashlib.sha256(f"{processor_name()} {torch.__version__}".encode()).hexdigest()[:16]
    path = user_cache_path("sg") / f"kernels-{identity}"
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not path.exists() or path.read_text() not in KERNELS[1:]:
                path.write_text(_measure())
            return path.read_text()
    return "default"


def keep_freed_memory() -> None:
    """Once glibc has freed so large a block, it keeps smaller ones, whose pages then fault in only once."""
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def return_freed_memory() -> None:
    """Makes glibc map each large block by itself. Its heap does not reuse the holes that they leave."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**21)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**26)


def trim_heap() -> None:
    """Hands the heap's free pages back. Each thread has its own heap, and cannot reuse another's."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def cpu_has_bf16() -> bool:
    """Whether the processor multiplies bfloat16 numbers itself."""
    return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().partition("\n\n")[0].splitlines() if cpuinfo.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    if "model name" not in facts:
        return platform.processor() or platform.machine()
    return f"{facts['model name']} (family {facts.get('cpu family')}, model {facts.get('model')})"


def _measure() -> str:
    matrix = torch.ones(256, 512, dtype=torch.float32, device="cpu")
    best = {F.linear: float("inf"), torch_internals.onednn_linear: float("inf")}
    for _ in range(15):
        for product in best:
            started = time.perf_counter()
            product(matrix, matrix, None)
            best[product] = min(best[product], time.perf_counter() - started)
    return "onednn" if best[torch_internals.onednn_linear] * _MARGIN < best[F.linear] else "default"


class _OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(
            inputs if ctx.needs_input_grad[1] else None, weight if ctx.needs_input_grad[0] else None
        )
        return torch_internals.onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        rows = gradient.flatten(0, -2)
        # Through apply, so that a critic can differentiate this again.
        product = _OneDNNLinear.apply if torch.is_grad_enabled() else torch_internals.onednn_linear
        return (
            None if weight is None else product(gradient, weight.T, None),
            None if inputs is None else product(rows.T, inputs.flatten(0, -2).T, None),
            rows.sum(0) if ctx.needs_input_grad[2] else None,
        )


def has_large_products(module: nn.Module, inputs: Sequence[Tensor]) -> bool:
    """Whether `OneDNNProducts` could gain more on `module` than it costs on each of the other calls."""
    largest = max((each.numel() for each in module.parameters() if each.ndim == 2), default=0)
    return largest * max(each.shape[:1].numel() for each in inputs) >= 16 * _SMALLEST_PRODUCT


class OneDNNProducts(TorchFunctionMode):
    """Sends large float32 linear layers through oneDNN, in this thread only and with no edit to the model."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in (F.linear, torch.ops.aten.linear.default) and not kwargs:
            inputs, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
            plain = inputs.dtype == weight.dtype == torch.float32 and inputs.ndim > 1 and weight.ndim == 2
            if (
                plain
                and inputs.is_cpu
                and inputs.numel() * len(weight) >= _SMALLEST_PRODUCT
                and not torch.compiler.is_compiling()
                # A checkpoint recomputes with the plain product, which saves the weight transposed.
                and not saving_is_intercepted()
            ):
                return _OneDNNLinear.apply(inputs, weight, bias)
        return function(*args, **(kwargs or {}))
