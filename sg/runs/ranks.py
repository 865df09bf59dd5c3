"""A run under torchrun. Rank 0 runs it as a single process would, and the others only run their stages."""

import json
import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from typing import Any

import torch

from sg.data import Data
from sg.engine import Engine, sharded_checkpoint
from sg.engine.executors.base import RUN
from sg.engine.executors.distributed.control_plane import ControlPlane
from sg.engine.executors.distributed.executor import CLOSE, Distributed
from sg.engine.executors.distributed.rendezvous import launch_store
from sg.engine.executors.distributed.wire import loaded, saved
from sg.errors import UsageError
from sg.kernels import resolve_kernels
from sg.randomness import seeded_globals
from sg.runs.assembly import build_data
from sg.runs.attributes import Values, changes
from sg.runs.behaviour import arithmetic
from sg.runs.config import Config
from sg.runs.config.schema import flatten
from sg.runs.launch import Launch
from sg.runs.resume import differences, with_choices
from sg.runs.signals import Interrupted, StopRequest

_CHOOSE, _REPORT = "settle the config", "report the result"
_COLLECT, _RESTORE = "collect the Python state", "restore the Python state"
_ROUNDING = "compare arithmetic"
_runs_of_this_process = count()


def run_on_ranks(
    config: Config, executor: Distributed, lead: Callable[[Config, Launch], dict[str, Any]]
) -> dict[str, Any]:
    """Every rank returns the summary, or raises the same kind of error."""
    with executor.connected() as control:
        if config.device == "cuda":
            config = replace(config, device=_own_gpu())
        if config.device != "cpu":
            torch.cuda.set_device(config.device)
        _require_one_config(config, control)
        outcome: Any = None
        if control.rank:
            _follow(config, executor, control)
        else:
            launch = _Leading(executor, control)
            try:
                outcome = lead(replace(config, out_dir=config.out_dir or launch.earlier_folder()), launch)
            except Interrupted as stop:
                outcome = int(stop.signal_number), str(stop)
        outcome = control.all_gather(_REPORT, outcome)[0]
    if isinstance(outcome, tuple):
        raise Interrupted(*outcome)
    return outcome


def _own_gpu() -> str:
    index, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    if index >= gpus:
        raise UsageError(
            f"Each rank needs a GPU of its own, and this host has {gpus}. "
            f"Add device=cpu, or start it with --nproc-per-node={gpus}."
        )
    return f"cuda:{index}"


class _Leading(Launch):
    def __init__(self, executor: Distributed, control: ControlPlane) -> None:
        super().__init__(executor)
        self._control, self._depth = control, executor.ranks // executor.replicas
        self._other_replicas: list[Values] = [{} for _ in range(1, executor.replicas)]
        """The attributes that each has changed. They saw other data, so this process must not take them."""
        self._folder_key = f"folder/{os.environ.get('TORCHELASTIC_RUN_ID')}/{next(_runs_of_this_process)}"
        control.handlers["signal"] = lambda _, number: setattr(self.stop, "signal_number", number)

    def engine(self, config: Config, data: Data) -> Engine:
        assert config.lr_schedule.horizon is not None
        kernels = resolve_kernels(config.train.kernels, torch.device(config.device), config.train.precision)
        self._control.all_gather(_CHOOSE, {"kernels": kernels, "horizon": config.lr_schedule.horizon})
        return super().engine(with_choices(config, kernels=kernels, horizon=config.lr_schedule.horizon), data)

    def new_folder(self) -> Path:
        path = super().new_folder()
        launch_store().set(self._folder_key, str(path))
        return path

    def synchronise(self) -> None:
        self._others = [loaded(each) for each in self._control.all_gather(_COLLECT)[1:]]
        for rank, theirs in enumerate(self._others, 1):
            replica = rank // self._depth
            held = self._other_replicas[replica - 1] if replica else self.attributes
            held.update(theirs["attributes"])

    def other_arithmetics(self) -> list[str]:
        return self._control.all_gather(_ROUNDING)[1:]

    def python_state(self) -> dict[str, Any]:
        self.synchronise()
        state = super().python_state()
        for theirs in self._others:
            state["unsaved"] += theirs["unsaved"]
            state["generators"] += theirs["generators"]
        if self._other_replicas:
            state["other_replicas"] = list(map(dict, self._other_replicas))
        return state

    def load_python_state(self, state: dict[str, Any]) -> None:
        self._control.all_gather(_RESTORE, saved(state))
        super().load_python_state(state)
        self._other_replicas = [
            dict(_attributes_of(replica, state)) for replica in range(1, len(self._other_replicas) + 1)
        ]

    def earlier_folder(self) -> str | None:
        """The folder that this run was given before torchrun restarted it."""
        store = launch_store()
        return store.get(self._folder_key).decode() if store.check([self._folder_key]) else None


def _attributes_of(replica: int, state: dict[str, Any]) -> Values:
    has_own = replica and "other_replicas" in state
    return state["other_replicas"][replica - 1] if has_own else state["attributes"]


class _ForwardedStop(StopRequest):
    def __init__(self, control: ControlPlane) -> None:
        super().__init__()
        self._control = control

    def _receive(self, number: int, frame: object) -> None:
        super()._receive(number, frame)
        self._control.post(0, "signal", int(number))


def _follow(config: Config, executor: Distributed, control: ControlPlane) -> None:
    if control.next_purpose() == _REPORT:  # the run was already finished
        return
    config = with_choices(config, **control.all_gather(_CHOOSE)[0])
    launch = Launch(executor)
    launch.rank = control.rank
    with (
        closing(launch.engine(config, build_data(config))) as engine,
        _ForwardedStop(control),
        seeded_globals(config.seed, "training", control.rank),
    ):
        reported = launch.attributes.values()
        while (purpose := control.next_purpose()) != CLOSE:
            if purpose == RUN:
                engine.run(())
            elif purpose == _COLLECT:
                # Only what this rank's stages changed: its copies of the others are out of date.
                before, reported = reported, launch.attributes.values()
                news = launch.python_state() | {"attributes": changes(before, reported)}
                control.all_gather(_COLLECT, saved(news))
            elif purpose == _ROUNDING:
                control.all_gather(_ROUNDING, arithmetic(engine.device))
            elif purpose == _RESTORE:
                state = loaded(control.all_gather(_RESTORE)[0])
                launch.load_python_state(state | {"attributes": _attributes_of(executor.replica, state)})
                reported = launch.attributes.values()
            elif purpose == sharded_checkpoint.SAVE:
                engine.save("")
            elif purpose == sharded_checkpoint.LOAD:
                engine.load("")
            else:
                engine.load_state_dict({})


def _require_one_config(config: Config, control: ControlPlane) -> None:
    first, *others = (
        flatten(json.loads(each)) for each in control.all_gather("compare", json.dumps(asdict(config)))
    )
    for rank, theirs in enumerate(others, 1):
        if lines := differences(first, theirs, "rank 0", f"rank {rank}"):
            raise UsageError("\n".join(["Every rank must be given the same settings.", *lines]))
