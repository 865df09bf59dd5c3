"""The parts of a run that depend on how many processes take part. Here there is one."""

from pathlib import Path
from typing import Any

from sg.data import Data
from sg.engine import Engine
from sg.engine.executors import Executor
from sg.randomness import global_states, set_global_states
from sg.runs.assembly import build_engine_and_state
from sg.runs.config import Config
from sg.runs.folder import new_folder
from sg.runs.plain_data import decode, encode
from sg.runs.signals import StopRequest


class Launch:
    rank = 0

    def __init__(self, executor: Executor | None) -> None:
        self.executor = executor
        self.stop = StopRequest()

    def engine(self, config: Config, data: Data) -> Engine:
        engine, self.attributes = build_engine_and_state(config, data, self.executor)
        return engine

    def new_folder(self) -> Path:
        return new_folder("outputs")

    def synchronise(self) -> None:
        """Bring the model's attributes up to date in this process."""

    def other_arithmetics(self) -> list[str]:
        return []

    def python_state(self) -> dict[str, Any]:
        """What a checkpoint needs besides the engine's state."""
        return {
            "attributes": self.attributes.saved(),
            "unsaved": self.attributes.unsaved(),
            "generators": [encode(global_states())],  # of each rank
        }

    def load_python_state(self, state: dict[str, Any]) -> None:
        self.attributes.load(state["attributes"])
        if self.rank < len(state["generators"]):
            set_global_states(decode(state["generators"][self.rank]))
