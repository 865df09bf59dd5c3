"""The executor that torchrun starts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from sg.engine.executors.base import Executor
from sg.engine.executors.distributed.balance import owners_of
from sg.engine.executors.distributed.control_plane import ControlPlane
from sg.engine.executors.distributed.nccl_transport import NcclTransport
from sg.engine.executors.distributed.rank_runner import RankRunner
from sg.engine.executors.distributed.remote_stages import RemoteStageCache
from sg.engine.executors.distributed.rendezvous import rank_and_size
from sg.engine.executors.distributed.roles import Leader, follow
from sg.engine.executors.distributed.wire import loaded, saved
from sg.engine.job import Job
from sg.errors import UsageError
from sg.methods.base import Worker

MAX_TIMEOUT = 86_400
RUN, LOAD, CLOSE = "run", "load a state", "close the engine"


class Distributed(Executor):
    """A run of neighbouring stages on each rank. `timeout` seconds of silence from a rank end the job.

    Every rank builds the engine and makes the same calls of `run`, `load_state_dict` and `close`. The
    starting weights, the batches and a loaded state are rank 0's. Any rank may read the engine by itself.
    """

    name = "distributed"

    def __init__(self, timeout: float = 60.0) -> None:
        if (
            isinstance(timeout, bool)
            or not isinstance(timeout, int | float)
            or not 1 <= timeout <= MAX_TIMEOUT
        ):
            raise UsageError(f"executor.timeout must be from 1 to {MAX_TIMEOUT} seconds, not {timeout!r}.")
        self.timeout = timeout
        self.rank, self.ranks = rank_and_size()
        self.stopped = False
        """Whether any rank's `stop` was true during the last run. It is the same on all ranks."""
        self._control: ControlPlane | None = None
        self._transport: NcclTransport | None = None
        self._kept_open = self._attached = False

    @contextmanager
    def connected(self) -> Iterator[ControlPlane]:
        """Connect the ranks before there is an engine, and beyond its end. An error here ends them all."""
        control, self._kept_open = self._connect(), True
        try:
            with self._propagating_errors():
                yield control
        finally:
            self._kept_open = False
            control.close()

    def prepare(self, costs: Sequence[float], settings: dict[str, Any]) -> None:
        if settings["timing_decides"]:
            raise UsageError("Free running needs executor=threads. A recorded order replays on any executor.")
        if self.ranks > len(costs):
            raise UsageError(
                f"{self.ranks} ranks need as many stages, and the model is cut into {len(costs)}. "
                "Cut it in more places, or start fewer ranks."
            )
        self._delay = settings["delay"]
        control = self._connect()
        with self._propagating_errors():
            proposals = control.all_gather("build an engine", (settings, owners_of(costs, self.ranks)))
            first, self._owners = proposals[0]
            for rank, (theirs, _) in enumerate(proposals):
                if differing := [key for key in first if first[key] != theirs[key]]:
                    raise UsageError(
                        f"Ranks 0 and {rank} built engines that differ in: {', '.join(differing)}."
                    )

    def attach(self, workers: Sequence[Worker]) -> None:
        control = self._connect()
        with self._propagating_errors():
            self._transport = self._transport or self._transport_for(control, workers[0].stage.part.device)
        self._remote_stages = RemoteStageCache(control, workers, self._owners)
        self._attached = True

    def owners(self, stages: int) -> Sequence[int]:
        return self._owners

    def run(self, job: Job) -> None:
        if not self._attached:
            raise UsageError("The engine is closed, and its ranks have disconnected.")
        control = self._connect()
        with self._propagating_errors():
            stopped = any(control.all_gather(RUN, bool(self.rank and job.feed.stop and job.feed.stop())))
            self._remote_stages.invalidate(job.mailbox)
            runner = RankRunner(job, control, self._owners, (self._transport or control).post)
            with runner.working():
                self.stopped = follow(runner) if self.rank else Leader(runner, self._delay, stopped).run()

    def refresh(self, everything: bool = False) -> None:
        try:
            self._remote_stages.refresh(everything)
        except BaseException:
            self._has_raised = True
            raise

    @contextmanager
    def exclusive_access(self) -> Iterator[None]:
        self.refresh()
        with self._remote_stages.lock:
            yield

    def broadcast_state(self, state: Any) -> Any:
        if self._control is not None and self._control.error is not None and not self._kept_open:
            self._disconnect()
        control = self._connect()
        with self._propagating_errors():
            content = control.all_gather(LOAD, None if self.rank else saved(state))[0]
            return loaded(content) if self.rank else state

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "backend": "nccl" if self._transport else "gloo",
            "rank_of_stage": self._owners,
        }

    def close(self) -> None:
        """Leaves the whole, current state on this rank, unless a job has already raised an error."""
        if not self._attached:
            return
        self._attached = False
        control = self._connect()
        try:
            if not self._has_raised:
                self.refresh(everything=True)
                # The ranks that wanted something else raise the error. This one has all that it needs.
                with suppress(UsageError):
                    control.all_gather(CLOSE)
        finally:
            self._disconnect()

    def _transport_for(self, control: ControlPlane, device: torch.device) -> NcclTransport | None:
        if device.type != "cuda":
            return None
        if device.index is None:
            raise UsageError("Give each rank a GPU of its own: device=f\"cuda:{os.environ['LOCAL_RANK']}\".")
        gpus = control.all_gather("compare GPUs", str(torch.cuda.get_device_properties(device).uuid))
        if len(set(gpus)) < len(gpus):
            raise UsageError("Two ranks are on one GPU, which NCCL refuses. Start one rank for each GPU.")
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = timedelta(seconds=self.timeout)
        store = dist.PrefixStore("nccl", control.store)
        return NcclTransport(
            control, dist.ProcessGroupNCCL(store, control.rank, control.size, options), device
        )

    def _connect(self) -> ControlPlane:
        if self._control is None:
            self._control, self._has_raised = ControlPlane(self.timeout), False
        return self._control

    def _disconnect(self) -> None:
        if self._transport is not None:
            self._transport.close()
            self._transport = None
        if self._control is not None and not self._kept_open:
            self._control.close()
            self._control = None

    @contextmanager
    def _propagating_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._has_raised = True
            self._connect().fail(error)
            raise
