"""The parts of starting a run that depend on how many processes take part. Here there is one."""

from pathlib import Path

from sg.data import Data
from sg.engine import Engine
from sg.engine.executors import Executor
from sg.runs.assembly import build_engine
from sg.runs.config import Config
from sg.runs.folder import new_folder
from sg.runs.signals import StopRequest


class Launch:
    def __init__(self, executor: Executor | None) -> None:
        self.executor = executor
        self.stop = StopRequest()

    def engine(self, config: Config, data: Data) -> Engine:
        return build_engine(config, data, self.executor)

    def new_folder(self) -> Path:
        return new_folder("outputs")
