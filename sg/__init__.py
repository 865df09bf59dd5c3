"""Synthetic gradients and decoupled training for PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sg import data, engine, methods, models, optim, predictors, recurrent, runs
    from sg.engine import Engine
    from sg.errors import LeakError, NonFiniteError, StageError, UsageError
    from sg.injection import Decoupled, GradientInjector, decouple
    from sg.partition import Balanced, Every, deferred
    from sg.partition.survey import survey

__all__ = [
    "Balanced",
    "Decoupled",
    "Engine",
    "Every",
    "GradientInjector",
    "LeakError",
    "NonFiniteError",
    "StageError",
    "UsageError",
    "data",
    "decouple",
    "deferred",
    "engine",
    "methods",
    "models",
    "optim",
    "predictors",
    "recurrent",
    "runs",
    "survey",
]

_HOMES = {
    "Engine": "engine",
    **dict.fromkeys(("LeakError", "NonFiniteError", "StageError", "UsageError"), "errors"),
    **dict.fromkeys(("Decoupled", "GradientInjector", "decouple"), "injection"),
    **dict.fromkeys(("Balanced", "Every", "deferred", "survey"), "partition"),
}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `--help` and config errors need not wait for torch.
    if name in _HOMES:
        return getattr(import_module(f"sg.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"sg.{name}")
    raise AttributeError(f"module 'sg' has no attribute '{name}'")
