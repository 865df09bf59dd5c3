"""Reads an engine stage by stage, on the ranks that run them."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sg.cuda_numerics import repeatable_cudnn
from sg.engine.diagnostics import Findings, diagnose
from sg.engine.executors.base import RUN, Executor
from sg.engine.job import Messages
from sg.engine.placement import stage_of_tensors, stages_using
from sg.engine.state import load_stages, stage_state
from sg.errors import UsageError
from sg.kernels import trim_heap
from sg.methods.base import Worker
from sg.partition.chain import ChainSubmodel
from sg.partition.paused import portable
from sg.partition.probe import in_mode
from sg.partition.splitting import Split
from sg.python_state import kept_python_state
from sg.randomness import GENERATOR_LOCK
from sg.trees import detached

Shard = dict[str, Any]
"""One stage's state: under "model" its entries of the model's `state_dict`, and under "stage" the rest."""


class Shards:
    """Any rank may read by itself. The others answer on a thread of their own, between jobs."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._lock = threading.RLock()
        self._values_lock = threading.RLock()
        """Held too while this rank's tensors may change. `gathered` leaves it free for others that gather."""
        self.is_gathered = False

    def bind(self, split: Split, workers: Sequence[Worker], mailbox: Messages) -> None:
        self._split, self._workers, self._mailbox = split, workers, mailbox
        self._stages = [worker.stage for worker in workers]
        self._owners = self._executor.owners(len(workers))
        self.own = [index for index, owner in enumerate(self._owners) if owner == self._executor.position]
        """The stages that run on this rank."""
        self._executor.serve(
            shard=self.shard,
            entries=self._entries,
            tensor=self._tensor,
            extra_state=self._extra_state,
            gauges=self._gauges,
            forward=self._forward,
            diagnose=self._diagnose,
        )

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around a job: once every rank has come no call is open, and a later one waits for the end."""
        self._executor.all_gather(RUN)
        with self._lock, self._values_lock:
            trim_heap()
            yield

    def names(self) -> list[list[str]]:
        """For each stage, the entries of the model's state that its rank must load."""
        split = self._split
        owners, users = stage_of_tensors(split, self._stages), stages_using(split, self._stages)
        modules = dict(split.model.named_modules(remove_duplicate=False))
        names: list[list[str]] = [[] for _ in self._stages]
        for name, value in split.model.state_dict(keep_vars=True).items():
            if isinstance(value, Tensor) and value in owners:
                # A weight that is trained comes to its other readers with each batch.
                stages: Iterable[int] = [owners[value]] if value.requires_grad else users[value]
            else:  # a module's extra state, which any stage that runs a part of it may read
                module = modules.get(name.rpartition(".")[0], split.model)
                first, last = split.ownership.first_stage, split.ownership.last_stage
                stages = range(first.get(module, 0), last.get(module, first.get(module, 0)) + 1)
            for stage in stages:
                names[stage].append(name)
        return names

    def shard(self, stage: int) -> Shard:
        """Of one of this rank's stages. It shares the live tensors."""
        with self._lock:
            model = self._entries(self.names()[stage])
            return {"model": model, "stage": stage_state(self._workers[stage], self._mailbox)}

    def load(self, stage: int, shard: Shard, copy: bool) -> Messages:
        """Returns the stage's messages in flight."""
        model, names = self._split.model, self.names()
        _require_same_names(names[stage], shard["model"])
        # Of an entry that several stages hold, the first one's counts.
        loaded = {name for earlier in self.own if earlier < stage for name in names[earlier]}
        entries: Any = OrderedDict(each for each in shard["model"].items() if each[0] not in loaded)
        entries._metadata = getattr(model.state_dict(), "_metadata", None)
        model.load_state_dict(entries, strict=False)
        return load_stages([self._workers[stage]], [shard["stage"]], copy)

    def load_own(self, state: dict[str, Any]) -> Messages:
        """From the state of a whole engine."""
        _require_same_names(self._split.model.state_dict(), state["model"])
        mailbox: Messages = {}
        for stage in self.own:
            model = {name: state["model"][name] for name in self.names()[stage]}
            mailbox |= self.load(stage, {"model": model, "stage": state["stages"][stage]}, copy=True)
        return mailbox

    def state(self, replica: int) -> dict[str, Any]:
        """The "model" and the "stages" of an engine's state."""
        shards = [self._ask(stage, "shard", stage, replica=replica) for stage in range(len(self._stages))]
        model = self._split.model.state_dict()
        for shard in reversed(shards):
            model.update(shard["model"])
        return {"model": model, "stages": [shard["stage"] for shard in shards]}

    def entries(self, names: Iterable[str]) -> Iterator[tuple[str, Any]]:
        """Of the model's state, fetched one at a time."""
        stage_of = {name: stage for stage, held in reversed(list(enumerate(self.names()))) for name in held}
        for name in names:
            yield name, self._ask(stage_of[name], "entries", [name])[name]

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """The whole model on this rank, for a while."""
        if self.is_gathered:
            yield
            return
        model, owners = self._split.model, stage_of_tensors(self._split, self._stages)
        # Not from the state_dict, which leaves out the buffers that are not persistent.
        fetched = {
            each: self._ask(owners[each], "tensor", name)
            for name, each in (*model.named_parameters(), *model.named_buffers())
            if owners[each] not in self.own
        }
        names = self.names()
        held = {name for stage in self.own for name in names[stage]}
        extra_states = {
            name.rpartition(".")[0]: self._ask(stage, "extra_state", name.rpartition(".")[0])
            for stage in reversed(range(len(names)))
            for name in names[stage]
            if name.rpartition(".")[2] == "_extra_state" and name not in held
        }
        with self._lock:
            for name, state in extra_states.items():
                model.get_submodule(name).set_extra_state(state)
            before = {each: each.data for each in fetched}
            self.is_gathered = True
            try:
                for tensor in before:
                    tensor.data = fetched.pop(tensor).to(tensor.device)
                yield
            finally:
                self.is_gathered = False
                for tensor, data in before.items():
                    tensor.data = data

    def gauges(self) -> dict[str, float]:
        found = [self._ask(stage, "gauges", stage) for stage in range(len(self._stages))]
        return {name: value for each in found for name, value in each.items()}

    def forward(self, inputs: Any) -> Any:
        """The model's output in eval mode. It follows the caller's autocast, and draws from its generator."""
        autocast = torch.is_autocast_enabled(self._stages[0].part.device.type)
        output, generator = self._ask(0, "forward", inputs, autocast, torch.get_rng_state())
        torch.set_rng_state(generator)
        return self._stages[0].moved(output)

    def diagnose(self, inputs: Any, labels: Any) -> dict[str, float]:
        return self._ask(0, "diagnose", inputs, labels, None).measures

    def _ask(self, stage: int, service: str, *arguments: Any, replica: int | None = None) -> Any:
        if self.is_gathered:  # two ranks that did so would wait for each other
            raise UsageError("With a deferred model on several ranks, do this outside engine.evaluating().")
        return self._executor.call(self._executor.rank_of(self._owners[stage], replica), service, *arguments)

    def _entries(self, names: Sequence[str]) -> dict[str, Any]:
        with self._lock:
            state = self._split.model.state_dict()
            return {name: state[name] for name in names}

    def _tensor(self, name: str) -> Tensor:
        path, _, last = name.rpartition(".")
        with self._values_lock:
            return getattr(self._split.model.get_submodule(path), last).detach()

    def _extra_state(self, module: str) -> Any:
        with self._values_lock:
            return self._split.model.get_submodule(module).get_extra_state()

    def _gauges(self, stage: int) -> dict[str, float]:
        return self._workers[stage].gauges()

    def _numerics(self) -> AbstractContextManager[None]:
        part = self._stages[self.own[0]].part
        return repeatable_cudnn(part.device, allow_tf32=part.settings.bf16)

    def _forward(self, value: Any, autocast: bool, generator: Tensor) -> tuple[Any, Tensor]:
        model, part, following = self._split.model, self._stages[self.own[0]].part, self.own[-1] + 1
        with (
            self._lock,
            self._values_lock,
            GENERATOR_LOCK,
            in_mode(model, training=False),
            kept_python_state([model]),
            torch.random.fork_rng(devices=[]),
            torch.no_grad(),
            part.settings.precision(part.device) if autocast else nullcontext(),
            self._numerics(),
            self._split.installed(),
        ):
            torch.set_rng_state(generator)
            for stage in (self._stages[index] for index in self.own):
                value, submodel = stage.moved(value), stage.submodel
                if isinstance(submodel, ChainSubmodel):
                    value = submodel.call(value)
                else:
                    value = detached(submodel.run(value, _no_loss, input_gradient=False).value)
            value, generator = portable(value, stored=False), torch.get_rng_state()
        if following == len(self._stages):
            return value, generator
        return self._ask(following, "forward", value, autocast, generator)

    def _diagnose(self, value: Any, labels: Any, generator: Tensor | None) -> Findings:
        following = self.own[-1] + 1
        rest: Callable[..., Any] | None = None
        if following < len(self._stages):
            rest = partial(self._ask, following, "diagnose")
        with self._lock, self._values_lock, self._numerics():
            return diagnose(
                self._split, [self._workers[each] for each in self.own], value, labels, generator, rest
            )


def _require_same_names(own: Iterable[str], stored: Iterable[str]) -> None:
    if odd := sorted(set(own) ^ set(stored)):
        raise RuntimeError(f"Error in loading state_dict: only the model or the state has {odd[0]}.")


def _no_loss(output: Any) -> Tensor:
    return torch.zeros(())
