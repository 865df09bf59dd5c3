"""The executor that torchrun starts."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist

from sg.engine.executors.base import RUN, Executor
from sg.engine.executors.distributed.balance import owners_of
from sg.engine.executors.distributed.control_plane import ON_EVERY_RANK, ControlPlane
from sg.engine.executors.distributed.nccl_transport import NcclTransport
from sg.engine.executors.distributed.rank_runner import RankRunner
from sg.engine.executors.distributed.remote_calls import RemoteCalls
from sg.engine.executors.distributed.remote_stages import RemoteStageCache
from sg.engine.executors.distributed.rendezvous import rank_and_size
from sg.engine.executors.distributed.replicas import ReplicaGroup
from sg.engine.executors.distributed.roles import Leader, follow
from sg.engine.executors.distributed.simulated_link import SimulatedLink
from sg.engine.executors.distributed.statistics import Meter, Statistics, hiding_delay
from sg.engine.executors.distributed.wire import loaded, saved
from sg.engine.job import Job, Messages
from sg.errors import UsageError
from sg.methods.base import Worker

MAX_TIMEOUT = 86_400
_ROUND_TRIPS = 3
LOAD, CLOSE = "load a state", "close the engine"


class Distributed(Executor):
    """A run of neighbouring stages on each rank. `timeout` seconds of silence from a rank end the job.

    Every rank builds the engine and makes the same calls of `run`, `load_state_dict` and `close`. The
    starting weights, the batches and a loaded state are rank 0's. Any rank may read the engine by itself.

    With `replicas`, so many pipelines each take a share of every batch, and average their gradients. `link`
    simulates a slower network, from `latency_ms` for each direction and `megabits` a second.
    """

    name = "distributed"

    def __init__(
        self, timeout: float = 60.0, replicas: int = 1, link: Mapping[str, Any] | None = None
    ) -> None:
        if (
            isinstance(timeout, bool)
            or not isinstance(timeout, int | float)
            or not 1 <= timeout <= MAX_TIMEOUT
        ):
            raise UsageError(f"executor.timeout must be from 1 to {MAX_TIMEOUT} seconds, not {timeout!r}.")
        self.timeout = timeout
        self.rank, self.ranks = rank_and_size()
        if type(replicas) is not int or replicas < 1 or self.ranks % replicas:
            raise UsageError(
                f"executor.replicas must divide the {self.ranks} ranks, and {replicas!r} does not."
            )
        self.replicas = replicas
        self.replica, self.position = divmod(self.rank, self.ranks // replicas)
        self.statistics: list[Statistics] = []
        """Of each rank, over all runs so far."""
        self._simulated, self._meter = SimulatedLink.from_settings(link, timeout), Meter()
        self._services = {"echo": lambda payload: payload, "round_trip": self._round_trip_ms}
        self._replica_group: ReplicaGroup | None = None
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
        depth = self.ranks // self.replicas
        if depth > len(costs):
            raise UsageError(
                f"{depth} ranks need as many stages, and the model is cut into {len(costs)}. "
                "Cut it in more places, or start fewer ranks."
            )
        if self._simulated and settings["device"] != "cpu":
            raise UsageError("executor.link does not slow down NCCL. Simulate a link with device=cpu.")
        self._delay, settings = settings["delay"], settings | {"replicas": self.replicas}
        control = self._connect()
        with self._propagating_errors():
            proposals = control.all_gather("build an engine", (settings, owners_of(costs, depth)))
            first, self._owners = proposals[0]
            self._pipelines = [
                [self.rank_of(owner, replica) for owner in self._owners] for replica in range(self.replicas)
            ]
            for rank, (theirs, _) in enumerate(proposals):
                if differing := [key for key in first if first[key] != theirs[key]]:
                    raise UsageError(
                        f"Ranks 0 and {rank} built engines that differ in: {', '.join(differing)}."
                    )

    def attach(self, workers: Sequence[Worker]) -> None:
        control = self._connect()
        with self._propagating_errors():
            self._transport = self._transport or self._transport_for(control, workers[0].stage.part.device)
            if self.replicas > 1:
                self._join_replicas(control, workers)
        self._remote_stages = RemoteStageCache(control, workers, self._pipelines[self.replica])
        self._attached = True

    def owners(self, stages: int) -> Sequence[int]:
        return self._owners

    def run(self, job: Job) -> None:
        control = self._open_control()
        with self._propagating_errors():
            stopped = any(control.all_gather(RUN, bool(self.rank and job.feed.stop and job.feed.stop())))
            self.invalidate(job.mailbox)
            runner = RankRunner(job, control, self._pipelines, (self._transport or control).post, self._meter)
            with runner.working():
                ending = follow(runner) if self.rank else Leader(runner, self._delay, stopped).run()
        self.stopped, self.statistics = ending
        if job.timeline is not None:
            job.timeline.ranks = self.statistics

    def suggest_delay(self) -> dict[str, float]:
        """Times a step's messages to the next rank and back, and finds the delay that hides the longest trip.

        One rank may call it alone, after a run. With no link inside a pipeline, the result is empty.
        """
        if not self._meter.steps:
            raise UsageError("A delay can be suggested only once a run has shown how long a step takes.")
        sizes = [int(each["bytes_sent"] / max(each["transfers"], 1)) for each in self.statistics]
        pairs = [pair for owners in self._pipelines for pair in pairwise(sorted(set(owners)))]
        if not pairs:
            return {}
        trip = max(self.call(rank, "round_trip", peer, sizes[rank]) for rank, peer in pairs)
        return {"round_trip_ms": trip, "suggested_delay": hiding_delay(trip, self.statistics)}

    def all_gather(self, purpose: str, value: Any = None) -> list[Any]:
        control = self._open_control()
        with self._propagating_errors():
            return control.all_gather(purpose, value)

    def together(self) -> AbstractContextManager[None]:
        self._open_control()
        return self._propagating_errors()

    def recover(self) -> None:
        if self._control is not None and self._control.error is not None and not self._kept_open:
            self._disconnect()
            self._connect()

    def serve(self, **services: Callable[..., Any]) -> None:
        self._services.update(services)

    def call(self, rank: int, service: str, *arguments: Any) -> Any:
        self._open_control()
        return self._calls.call(rank, service, *arguments)

    def invalidate(self, mailbox: Messages) -> None:
        self._remote_stages.invalidate(mailbox)

    def refresh(self, everything: bool = False) -> None:
        if self.is_sharded:
            return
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
        self.recover()
        control = self._connect()
        with self._propagating_errors():
            content = control.all_gather(LOAD, None if self.rank else saved(state))[0]
            return loaded(content) if self.rank else state

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "backend": "nccl" if self._transport else "gloo",
            "rank_of_stage": self._owners,
            "replicas": self.replicas,
            "sharded": self.is_sharded,
            "ranks": self.statistics,
        }

    def close(self) -> None:
        """Leaves the whole, current state on this rank, unless it is sharded or a job has failed."""
        if not self._attached:
            return
        control = self._connect()
        try:
            if not self._has_raised:
                self.refresh(everything=True)
                # The ranks that wanted something else raise the error. This one has all that it needs.
                with suppress(UsageError):
                    control.all_gather(CLOSE)
        finally:
            self._attached = False  # only now, since a call of another rank's may have passed through here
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

    def _join_replicas(self, control: ControlPlane, workers: Sequence[Worker]) -> None:
        own = [
            each.stage for each, owner in zip(workers, self._owners, strict=True) if owner == self.position
        ]
        parts = [part for stage in own for part in stage.parts]
        if self._replica_group is None:
            self._replica_group = ReplicaGroup(control, self.replicas, self.timeout, self._meter)
            self._replica_group.copy_first([each for part in parts for each in part.module.parameters()])
        for part in parts:
            part.learner.average = partial(self._replica_group.average, part.name, part.learner.parameters)

    def _round_trip_ms(self, peer: int, size: int) -> float:
        payload, times = torch.zeros(size, dtype=torch.uint8), []
        for _ in range(_ROUND_TRIPS):
            began = time.perf_counter()
            self.call(peer, "echo", payload)
            times.append(time.perf_counter() - began)
        return 1e3 * min(times)

    def _open_control(self) -> ControlPlane:
        if not self._attached:
            raise UsageError("The engine is closed, and its ranks have disconnected.")
        return self._connect()

    def _connect(self) -> ControlPlane:
        if self._control is None:
            self._control, self._has_raised = ControlPlane(self.timeout, self._simulated), False
            self._calls = RemoteCalls(self._control, self._services)
        return self._control

    def _disconnect(self) -> None:
        if self._replica_group is not None:
            self._replica_group.close()
            self._replica_group = None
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
            if not hasattr(error, ON_EVERY_RANK):
                self._has_raised = True
                self._connect().fail(error)
            raise
