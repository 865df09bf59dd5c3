"""Synthetic gradients and decoupled training for PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sg import methods, predictors
    from sg.engine import Engine
    from sg.errors import LeakError, NonFiniteError, StageError, UsageError
    from sg.injection import Balanced, Decoupled, Every, GradientInjector, decouple
    from sg.injection.survey import survey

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
    "decouple",
    "methods",
    "predictors",
    "survey",
]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `--help` and config errors need not wait for torch.
    if name in ("methods", "predictors"):
        return import_module(f"sg.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'sg' has no attribute '{name}'")
    home = "errors" if name.endswith("Error") else "engine" if name == "Engine" else "injection"
    return getattr(import_module(f"sg.{home}"), name)
