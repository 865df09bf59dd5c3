"""From overrides to a checked `Config`. Built-in parts are checked without importing torch."""

from sg.runs.config.loader import compose
from sg.runs.config.schema import Config

__all__ = ["Config", "compose"]
