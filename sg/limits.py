"""Limits that the config checks before torch is imported, and the engine again."""

MAX_DELAY = 1000
MAX_BLOCKS = 64
