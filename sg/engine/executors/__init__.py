"""Where and when a schedule's tasks run."""

from sg.engine.executors.base import Executor
from sg.engine.executors.distributed import Distributed
from sg.engine.executors.serial import Serial
from sg.engine.executors.streams import Streams
from sg.engine.executors.threads import Threads

__all__ = ["Distributed", "Executor", "Serial", "Streams", "Threads"]
