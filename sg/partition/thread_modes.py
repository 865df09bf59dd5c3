"""PyTorch's thread-local switches, which a paused forward pass must neither leave set nor lose."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch.autograd.graph import saved_tensors_hooks

from sg import torch_internals
from sg.errors import UsageError

_DEVICES = ("cpu", "cuda")


class ThreadModes:
    """The switches as the engine set them for the stage that is running."""

    def __init__(self) -> None:
        self._switches = _read()
        self._hooks = torch_internals.top_saved_tensors_hooks(False)
        self._inference = torch.is_inference_mode_enabled()

    def restore(self) -> None:
        _write(self._switches)

    def require_pausable(self, cut: str, mode: Any) -> None:
        if (
            torch_internals.top_function_mode() is not mode
            or torch.is_inference_mode_enabled() != self._inference
        ):
            raise UsageError(
                f"Cut '{cut}' lies inside the model's own inference_mode or TorchFunctionMode. Cut elsewhere."
            )

    @contextmanager
    def set_aside(self, cut: str) -> Iterator[None]:
        """Undo what the model has set, such as its own autocast, and set it again in the next stage."""
        changed = {name: value for name, value in _read().items() if value != self._switches[name]}
        with ExitStack() as reopen:
            # Activation checkpointing of the cut's own module ends just after the cut, and saves no more.
            while (hooks := torch_internals.top_saved_tensors_hooks(False)) != self._hooks:
                saved_tensors_hooks(*hooks).__exit__()
                reopen.callback(saved_tensors_hooks(_refusing(cut), hooks[1]).__enter__)
            self.restore()
            try:
                yield
            finally:
                self.__init__()  # type: ignore[misc]
                _write(self._switches | changed)


def _refusing(cut: str) -> Any:
    def pack(tensor: torch.Tensor) -> NoReturn:
        raise UsageError(
            f"Cut '{cut}' lies inside activation checkpointing or other hooks on saved tensors, which would "
            "recompute one stage inside another. Checkpoint each block on its own, or cut elsewhere."
        )

    return pack


def _read() -> dict[str, Any]:
    switches: dict[str, Any] = {"grad": torch.is_grad_enabled(), "cache": torch.is_autocast_cache_enabled()}
    return switches | {
        each: (torch.is_autocast_enabled(each), torch.get_autocast_dtype(each)) for each in _DEVICES
    }


def _write(switches: dict[str, Any]) -> None:
    torch.set_grad_enabled(switches["grad"])
    torch.set_autocast_cache_enabled(switches["cache"])
    for device in _DEVICES:
        torch.set_autocast_enabled(device, switches[device][0])
        torch.set_autocast_dtype(device, switches[device][1])
