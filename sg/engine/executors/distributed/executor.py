"""The executor that torchrun starts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from sg.engine.executors.base import Executor
from sg.engine.executors.distributed.balance import owners_of
from sg.engine.executors.distributed.freight import Freight
from sg.engine.executors.distributed.joining import rank_and_size
from sg.engine.executors.distributed.mirror import Mirror
from sg.engine.executors.distributed.roles import Leader, follow
from sg.engine.executors.distributed.shift import Shift
from sg.engine.executors.distributed.team import Team
from sg.engine.executors.distributed.wire import loaded, saved
from sg.engine.job import Job
from sg.errors import UsageError

if TYPE_CHECKING:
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
        self._team: Team | None = None
        self._freight: Freight | None = None
        self._lent = self._attached = False

    @contextmanager
    def connected(self) -> Iterator[Team]:
        """Connect the ranks before there is an engine, and beyond its end. An error here ends them all."""
        team, self._lent = self._connect(), True
        try:
            with self._failing_together():
                yield team
        finally:
            self._lent = False
            team.leave()

    def prepare(self, costs: Sequence[float], settings: dict[str, Any]) -> None:
        if settings["timing_decides"]:
            raise UsageError("Free running needs executor=threads. A recorded order replays on any executor.")
        if self.ranks > len(costs):
            raise UsageError(
                f"{self.ranks} ranks need as many stages, and the model is cut into {len(costs)}. "
                "Cut it in more places, or start fewer ranks."
            )
        self._delay = settings["delay"]
        team = self._connect()
        with self._failing_together():
            proposals = team.meet("build an engine", (settings, owners_of(costs, self.ranks)))
            first, self._owners = proposals[0]
            for rank, (theirs, _) in enumerate(proposals):
                if differing := [key for key in first if first[key] != theirs[key]]:
                    raise UsageError(
                        f"Ranks 0 and {rank} built engines that differ in: {', '.join(differing)}."
                    )

    def attach(self, workers: Sequence["Worker"]) -> None:
        team = self._connect()
        with self._failing_together():
            self._freight = self._freight or self._freight_for(team, workers[0].stage.part.device)
        self._mirror = Mirror(team, workers, self._owners)
        self._attached = True

    def run(self, job: Job) -> None:
        if not self._attached:
            raise UsageError("The engine is closed, and its ranks have parted.")
        team = self._connect()
        with self._failing_together():
            stopped = any(team.meet(RUN, bool(self.rank and job.feed.stop and job.feed.stop())))
            self._mirror.outdate(job.mailbox)
            shift = Shift(job, team, self._owners, (self._freight or team).post)
            with shift.working():
                self.stopped = follow(shift) if self.rank else Leader(shift, self._delay, stopped).run()

    def refresh(self, everything: bool = False) -> None:
        try:
            self._mirror.refresh(everything)
        except BaseException:
            self._has_raised = True
            raise

    @contextmanager
    def borrowing(self) -> Iterator[None]:
        self.refresh()
        with self._mirror.lock:
            yield

    def agreed(self, state: Any) -> Any:
        if self._team is not None and self._team.error is not None and not self._lent:
            self._disconnect()
        team = self._connect()
        with self._failing_together():
            content = team.meet(LOAD, None if self.rank else saved(state))[0]
            return loaded(content) if self.rank else state

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "backend": "nccl" if self._freight else "gloo",
            "rank_of_stage": self._owners,
        }

    def close(self) -> None:
        """Leaves the whole, current state on this rank, unless a job has already raised an error."""
        if not self._attached:
            return
        self._attached = False
        team = self._connect()
        try:
            if not self._has_raised:
                self.refresh(everything=True)
                # The ranks that wanted something else raise the error. This one has all that it needs.
                with suppress(UsageError):
                    team.meet(CLOSE)
        finally:
            self._disconnect()

    def _freight_for(self, team: Team, device: torch.device) -> Freight | None:
        if device.type != "cuda":
            return None
        if device.index is None:
            raise UsageError("Give each rank a GPU of its own: device=f\"cuda:{os.environ['LOCAL_RANK']}\".")
        gpus = team.meet("compare GPUs", str(torch.cuda.get_device_properties(device).uuid))
        if len(set(gpus)) < len(gpus):
            raise UsageError("Two ranks are on one GPU, which NCCL refuses. Start one rank for each GPU.")
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = timedelta(seconds=self.timeout)
        store = dist.PrefixStore("nccl", team.store)
        return Freight(team, dist.ProcessGroupNCCL(store, team.rank, team.size, options), device)

    def _connect(self) -> Team:
        if self._team is None:
            self._team, self._has_raised = Team(self.timeout), False
        return self._team

    def _disconnect(self) -> None:
        if self._freight is not None:
            self._freight.close()
            self._freight = None
        if self._team is not None and not self._lent:
            self._team.leave()
            self._team = None

    @contextmanager
    def _failing_together(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._has_raised = True
            self._connect().fail(error)
            raise
