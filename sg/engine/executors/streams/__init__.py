"""One CUDA stream for each stage, with the stages replayed as graphs."""

from sg.engine.executors.streams.executor import Streams

__all__ = ["Streams"]
