"""Trains the stages of a model out of order."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from sg import torch_internals
from sg.contention import share_cores
from sg.cuda_numerics import repeatable_cudnn
from sg.engine import sharded_checkpoint
from sg.engine.assembly import Cost, Heads, assemble, cut_cost, split_for, stage_costs
from sg.engine.codecs import Codec, Compression, resolve_codec
from sg.engine.diagnostics import diagnose
from sg.engine.executors import Distributed, Executor
from sg.engine.executors.choice import choose_executor
from sg.engine.feed import Feed
from sg.engine.guard import Guard
from sg.engine.job import Job, Messages, StepWatcher
from sg.engine.migration import FORMAT_VERSION, migrated
from sg.engine.model_watch import ModelWatch
from sg.engine.order import Order
from sg.engine.overlap import Overlap
from sg.engine.placement import keep_own_stages, to_meta, with_trial_values
from sg.engine.shards import Shards
from sg.engine.state import drop_moments, load_stages, stage_state
from sg.engine.timeline import Timeline
from sg.engine.traced_states import untraced
from sg.errors import StageError, UsageError, unknown
from sg.injection import GradientInjector
from sg.kernels import keep_freed_memory, resolve_kernels, trim_heap
from sg.limits import MAX_DELAY
from sg.losses import Loss, default_loss, soft_label_loss
from sg.methods import DNI, Method
from sg.methods.heads import connect_heads, copy_plan
from sg.optim.groups import Group, patterns, require_known_settings, settings_by_parameter
from sg.optim.roles import hidden_matrices
from sg.partition.chain import Chain
from sg.partition.cutting import find_cuts, restored_on_failure
from sg.partition.deferral import TrialValues, allocate, pending, require_unedited, seeds
from sg.partition.placement import After, Balanced, Every
from sg.partition.probe import device_of, fresh_copy, in_mode
from sg.predictors.monitor import Monitor
from sg.python_state.reach import Unwatchable
from sg.randomness import global_states, set_global_states
from sg.stages.learner import OptimizerFactory
from sg.stages.part import Settings, gathered
from sg.stages.rates import NO_RATE
from sg.stages.recipe import Recipe
from sg.stages.schedule import Plan, PlanContext, Schedule
from sg.trees import call_with, map_tensors


class Engine(Unwatchable):
    """Cuts `model` after the named modules, or takes a list of stages, and trains it in place.

    `example` is one batch, (inputs, labels). `loss(output, labels)` returns a mean or a sum. `optimizer` is
    called once for each stage and predictor, and `lr_schedule(step)` multiplies its rate. `delay` is how many
    batches late a predictor learns. `codec` compresses what crosses the cuts. The result depends on the
    arguments and the seed, never on the executor. Each rank holds only its stages of a deferred model.
    """

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module],
        after: After | None = None,
        *,
        example: tuple[Any, Any],
        method: Method | None = None,
        loss: Loss | None = None,
        num_classes: int | None = None,
        optimizer: OptimizerFactory | None = None,
        lr_schedule: Callable[[int], float] | None = None,
        groups: Sequence[Group] = (),
        clip: float | None = None,
        accumulate: int = 1,
        delay: int = 1,
        codec: str | Codec | None = None,
        free_running: bool | Sequence[str] = False,
        executor: str | Executor = "auto",
        device: str | torch.device | None = None,
        precision: str = "fp32",
        kernels: str = "auto",
        tied: str = "refuse",
        seed: int = 0,
        trace: bool = False,
    ) -> None:
        if not isinstance(delay, int) or not 0 <= delay <= MAX_DELAY:
            raise UsageError(f"The delay must be a whole number from 0 to {MAX_DELAY}, not {delay}.")
        recipe = Recipe(clip, accumulate)
        if precision not in ("fp32", "bf16"):
            raise unknown("precision", precision, ("fp32", "bf16"))
        if not isinstance(example, tuple | list) or len(example) != 2:
            raise UsageError("The example must be one batch, a pair (inputs, labels).")
        torch_internals.CHECKPOINT_DETECTION.require()
        if not isinstance(model, nn.Module) or isinstance(model, nn.ModuleList):
            model = Chain(*model)
            after = [str(index) for index in range(len(model) - 1)] if after is None else after
        self.method = method or DNI()
        self.device = device_of(model) if device is None else torch.device(device)
        self._codec = None if codec is None else resolve_codec(codec)
        executor = Distributed() if executor == "distributed" else executor
        self.is_sharded = bool(pending(model)) and isinstance(executor, Executor) and executor.ranks > 1
        """Whether this rank has memory only for its own stages."""
        trial_values = TrialValues(self.device)
        require_unedited(pending(model))
        if self.is_sharded:
            trial_values.fill(pending(model))
        else:
            allocate(pending(model), self.device)
        self.model = model.to(self.device) if model.training else model.to(self.device).train()
        self.delay, self.seed, self.step = delay, seed, 0
        if self.device.type == "cpu":
            keep_freed_memory()
            share_cores()
        self.kernels = resolve_kernels(kernels, self.device, precision)
        self._rate_at = lr_schedule or (lambda step: 1.0)
        self._settings = Settings(
            optimizer or partial(torch.optim.Adam, lr=1e-3),
            seed,
            precision == "bf16",
            self.kernels == "onednn",
            recipe,
        )
        self._example = fresh_copy(map_tensors(lambda tensor: tensor.to(self.device), tuple(example)))
        if loss is None:
            is_soft = num_classes and isinstance(example[1], torch.Tensor) and example[1].is_floating_point()
            loss = soft_label_loss if is_soft else default_loss
        if isinstance(loss, nn.Module):
            loss.to(self.device)
        self._heads_use_loss, self._monitor, generators = True, Monitor(), global_states()

        def cut(rule: After) -> list[Cost]:
            set_global_states(generators)
            self._make_stages(rule, loss, num_classes, tied, groups)
            if self.is_sharded:
                with_trial_values(self.stages, trial_values)
            self._make_workers()
            return stage_costs(self._split, self.workers, self._example)

        with restored_on_failure(model):
            measured = cut(Every() if after is None else after)
            if isinstance(after, Balanced) and after.count_predictors:
                measured = cut(replace(after, cut_cost=cut_cost(measured)))
        costs = [float(sum(each)) for each in measured]
        require_known_settings(groups, (stage.part.learner.optimizer for stage in self.stages))
        self._groups = sorted(map(patterns, groups))
        self.order = Order(len(self.stages), free_running)
        if self.order.free and not self.method.runs_freely:
            raise UsageError(
                f"{type(self.method).__name__} with these settings needs every stage on every batch."
            )
        if lr_schedule and not all(part.learner.has_rate for stage in self.stages for part in stage.parts):
            raise UsageError(NO_RATE)
        self.timeline = Timeline([stage.name for stage in self.stages]) if trace else None
        self._mailbox: Messages = {}
        self._failed = False
        self._watch = ModelWatch(model)
        self._rates: dict[int, float] = {}
        steady = self._plan_for(PlanContext(len(self.stages), delay, 2**40, seed, clips=clip is not None))
        self.executor = choose_executor(
            executor, self.device, steady, costs, self.order.free, self._needs_lock_step
        )
        self.executor.prepare(costs, self._deciding_settings(steady))
        self.executor.is_sharded, self._settings.replica = self.is_sharded, self.executor.replica
        self._settings.overlaps = self.executor.overlaps
        self._shards = Shards(self.executor)
        if self.is_sharded:
            set_global_states(generators)
            self._keep_own_stages()
        self._attach()
        if self.is_sharded:
            self.executor.all_gather("finish building")
        elif self.executor.ranks > 1:  # so that all start from the weights of rank 0
            self.load_state_dict(self._header() | self._whole_state())

    @property
    def injectors(self) -> dict[str, GradientInjector]:
        """By cut. A hook on one sees the gradient that its stage updates from, and may replace it."""
        return {stage.cut: stage.injector for stage in self.stages if stage.cut is not None}

    def run(
        self,
        batches: Iterable[Any],
        steps: int | None = None,
        stop: Callable[[], bool] | None = None,
        on_step: StepWatcher | None = None,
    ) -> dict[str, list[float]]:
        """Train on (inputs, labels) pairs until they end, `steps` are done or `stop()` is true.

        Returns each metric's values in batch order. Dividing the steps over several calls changes nothing.
        `on_step(step, metrics)` is called as each step ends, with several ranks on rank 0. It must not use
        the engine.
        """
        self._require_whole()
        with self._shards.running() if self._answers_calls else nullcontext():
            return self._run(batches, steps, stop, on_step)

    def _run(
        self,
        batches: Iterable[Any],
        steps: int | None,
        stop: Callable[[], bool] | None,
        on_step: StepWatcher | None,
    ) -> dict[str, list[float]]:
        self._watch.ready_to_train()
        if self._split.is_outdated():
            self._split_again()
        unfinished = sorted({batch for _, _, batch in self._mailbox})
        self._rates = {
            each: self._rates[each] if each in self._rates else self._rate_at(each) for each in unfinished
        }
        schedule = Schedule(self._plan, self.step, unfinished)
        end = math.inf if steps is None else self.step + steps
        feed = Feed(
            iter(batches), schedule, self.stages, end, stop, self.order.admit, self._rate_at, self._rates
        )
        feed.replicas = self.executor.replicas
        job = Job(
            self.workers,
            self._mailbox,
            feed,
            self._guard,
            self._overlap,
            self._plan,
            self.step,
            self.order.decides,
            self.timeline,
            on_step,
            None if self._codec is None else Compression(self._codec, self._split.boundaries),
        )
        self._failed = True
        with (
            torch.enable_grad(),
            repeatable_cudnn(self.device, allow_tf32=self._settings.bf16),
            self._split.installed(),
        ):
            self.executor.run(job)
        self.step = schedule.step
        results = job.results()
        self._monitor.observe_metrics(self.cuts, results)
        job.require_finite_weights(self._shards.own, self.step)
        self._failed = False
        if feed.error is not None:
            raise feed.error
        return results

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """The whole model on this rank, in eval mode, with no gradients and the engine's precision."""
        self.executor.refresh()
        with (
            self._shards.gathered() if self.is_sharded else nullcontext(),
            in_mode(self.model, training=False),
            self._inference(),
            gathered([stage.part for stage in self.stages]),
        ):
            yield

    @contextmanager
    def predicting(self) -> Iterator[Callable[[Any], Any]]:
        """Like `evaluating`, but yields a function from inputs to output, and gathers no sharded model."""
        if self.is_sharded and not self._shards.is_gathered:
            with self._inference():
                yield self._shards.forward
        else:
            with self.evaluating():
                yield lambda inputs: call_with(self.model, self.stages[0].moved(inputs))

    def predict(self, inputs: Any) -> Any:
        """The model's output, in eval mode."""
        with self.predicting() as forward:
            return forward(inputs)

    def diagnose(self, inputs: Any, labels: Any) -> dict[str, float]:
        """Each cut's synthetic gradient against full backprop's on one batch. Training is not affected."""
        if all(worker.estimate is None for worker in self.workers[:-1]):
            return {}
        if self.is_sharded:
            return self._shards.diagnose(inputs, labels)
        with self.executor.exclusive_access(), repeatable_cudnn(self.device, allow_tf32=self._settings.bf16):
            return diagnose(self._split, self.workers, inputs, labels).measures

    def gauges(self) -> dict[str, float]:
        if any(worker.gauges() for worker in self.workers):
            if self.is_sharded:
                return self._shards.gauges()
            self.executor.refresh()
        return {name: value for worker in self.workers for name, value in worker.gauges().items()}

    def model_entries(self, names: Iterable[str]) -> Iterator[tuple[str, Any]]:
        """The current values of these entries of the model's `state_dict`. Shards send one at a time."""
        if self.is_sharded:
            return self._shards.entries(names)
        self.executor.refresh()
        state = self.model.state_dict()
        return ((name, state[name]) for name in names)

    def describe(self) -> dict[str, Any]:
        return {
            "cuts": self.cuts,
            "executor": self.executor.describe(),
            "lock_step": self._overlap.reason,
            "kernels": self.kernels,
            "torch_fallbacks": torch_internals.fallbacks(),
            "device": str(self.device),
            "torch_threads": torch.get_num_threads(),
            "model_parameters": sum(each.numel() for each in self.model.parameters()),
            "helper_parameters": sum(
                each.numel()
                for stage in self.stages
                for part in stage.parts[1:]
                for each in part.module.parameters()
            ),
        }

    def state_dict(self) -> dict[str, Any]:
        """All that a run needs to go on exactly, on this rank. Like a module's, it shares live tensors."""
        self._require_whole()
        if not self._answers_calls:
            return self._header() | self._whole_state()
        first, *others = map(self._shards.state, range(self.executor.replicas))
        return self._header() | first | ({"other_replicas": others} if others else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """With several ranks, all call this and load the state that rank 0 gives; the others may give {}."""
        stored = self.executor.broadcast_state(state)
        state = migrated(stored)
        with self._loading(state):
            if stored["format_version"] == 1 and self._split.paused is not None:
                if self.is_sharded:
                    raise UsageError(
                        "Load this state of 0.1.0 into a plainly built model (train.shard=false)."
                    )
                state = untraced(state, self._split, self.stages, self._example)
            if self.executor.replica and "other_replicas" in state:
                state = state["other_replicas"][self.executor.replica - 1]
            if self.is_sharded:
                self._mailbox = self._shards.load_own(state)
            else:
                self.model.load_state_dict(state["model"])
                self._mailbox = load_stages(self.workers, state["stages"])

    def save(self, folder: str | Path) -> None:
        """Write the state with `torch.distributed.checkpoint`. Every rank calls this, for its own stages."""
        self._require_whole()
        with self.executor.together():
            sharded_checkpoint.save(
                self.executor, folder, self._header(), self._shards.own, self._shards.shard
            )

    def load(self, folder: str | Path) -> None:
        """What `save` wrote, on any number of ranks. Every rank calls this, and reads only its own stages."""
        self.executor.recover()
        with self.executor.together():
            folder, index = sharded_checkpoint.shared_index(self.executor, folder)
        with self._loading(migrated(index["state"]), own_only=True), self.executor.together():
            self._mailbox = {}
            for stage in self._shards.own:
                drop_moments(self.stages[stage])
                shard = sharded_checkpoint.load_shard(self.executor, folder, index, stage)
                self._mailbox |= self._shards.load(stage, shard, copy=False)
                del shard

    def close(self) -> None:
        self.executor.close()
        if self.is_sharded:
            to_meta(self.model)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _answers_calls(self) -> bool:
        """Whether the ranks read each other's stages through `Shards`."""
        return self.is_sharded or self.executor.replicas > 1

    @contextmanager
    def _inference(self) -> Iterator[None]:
        with (
            torch.no_grad(),
            self._settings.precision(self.device),
            repeatable_cudnn(self.device, allow_tf32=self._settings.bf16),
        ):
            yield

    def _header(self) -> dict[str, Any]:
        """The part of the state that belongs to no stage."""
        return {
            "format_version": FORMAT_VERSION,
            "step": self.step,
            "cuts": self.cuts,
            "order": self.order.taken,
            "heads_use_loss": self._heads_use_loss,
            "settings": self._identity() | self._replication(),
        }

    def _replication(self) -> dict[str, int]:
        return {"replicas": self.executor.replicas} if self.executor.replicas > 1 else {}

    def _whole_state(self) -> dict[str, Any]:
        self.executor.refresh(everything=True)
        return {
            "model": self.model.state_dict(),
            "stages": [stage_state(worker, self._mailbox) for worker in self.workers],
        }

    @contextmanager
    def _loading(self, header: dict[str, Any], own_only: bool = False) -> Iterator[None]:
        """Around the loading of the stages."""
        settings = self._header()["settings"]
        if (header["cuts"], header["settings"]) != (self.cuts, settings):
            raise UsageError(
                f"The state was saved with cuts {header['cuts']} and {header['settings']}, "
                f"but this engine has {self.cuts} and {settings}."
            )
        if header["heads_use_loss"] != self._heads_use_loss:
            self._swap_heads()
            self._shards.bind(self._split, self.workers, self._mailbox)
        self._failed = True
        yield
        self.step, self.order.taken = header["step"], list(header["order"])
        self._rates = {}
        self._attach()
        if own_only:
            self.executor.invalidate(self._mailbox)
        if own_only or self._answers_calls:
            self.executor.all_gather("finish loading")
        self._failed = False

    def _needs_lock_step(self) -> bool:
        guard = Guard(self._split, self.workers, self._watch)
        with self._split.installed():
            return Overlap(guard, [0] * len(self.stages), rank=0).reason is not None

    def _make_stages(
        self, rule: After, loss: Loss, num_classes: int | None, tied: str, groups: Sequence[Group]
    ) -> None:
        model, method, example, recipe = self.model, self.method, self._example, self._settings.recipe
        shares = tied == "refuse" and method.end_to_end
        trial, _ = find_cuts(model, rule, example[0], tied, carries_skips=True, shares_weights=shares)
        self.cuts = list(trial.nodes)
        recipe.groups = settings_by_parameter(model, groups)
        recipe.hidden = hidden_matrices(model, trial.output)
        self._split = split_for(model, self.cuts, example, loss, method.end_to_end)
        self.stages, self._other_heads = assemble(
            self._split, trial, example, loss, num_classes, self._settings, self.device, method.has_heads
        )

    def _make_workers(self) -> None:
        self.workers = self.method.workers(self.stages, fresh_copy(self._example))
        self._copy_readers = connect_heads(self.workers)

    def _swap_heads(self) -> None:
        """A state of release 0.1.0 goes on with the predictors that it had."""
        current = [Heads(stage.sites, stage.stand_in) for stage in self.stages]
        if current != self._other_heads:
            for stage, heads in zip(self.stages, self._other_heads, strict=True):
                stage.sites, stage.stand_in = heads
            self._other_heads = current
            self._make_workers()
        self._heads_use_loss = not self._heads_use_loss

    def _attach(self) -> None:
        self.executor.attach(self.workers)
        self._guard = Guard(self._split, self.workers, self._watch, optimizers=self.executor.overlaps)
        executor = self.executor
        with self._split.installed():
            owners = executor.owners(len(self.stages))
            self._overlap = Overlap(self._guard, owners, executor.position, executor.replicas)
        self._shards.bind(self._split, self.workers, self._mailbox)

    def _keep_own_stages(self) -> None:
        owners = self.executor.owners(len(self.stages))
        own = [index for index, owner in enumerate(owners) if owner == self.executor.position]
        sites = [
            [*stage.sites, *former.sites]
            for stage, former in zip(self.stages, self._other_heads, strict=True)
        ]
        keep_own_stages(self._split, self.stages, own, sites, self._make_workers, self.device)
        trim_heap()
        self._watch = ModelWatch(self.model)

    def _split_again(self) -> None:
        """Go from a chain to the model's own forward, which calls the hooks that a Sequential has got."""
        if self.is_sharded:
            raise UsageError("A Sequential with a cut inside got a hook. Add it before the engine is made.")
        split = split_for(self.model, self.cuts, self._example, self.stages[-1].loss, self.method.end_to_end)
        for new, old in zip(split.boundaries, self._split.boundaries, strict=True):
            new.sites = old.sites
        for stage, submodel in zip(self.stages, split.submodels, strict=True):
            stage.submodel = submodel
        self._split = split
        self.executor.refresh(everything=True)
        self._attach()

    def _identity(self) -> dict[str, Any]:
        """The settings on which the messages in flight, and the optimisers' states, depend."""
        accumulate = self._settings.recipe.accumulate
        return {
            "method": type(self.method).__name__,
            "delay": self.delay,
            "free_running": self.order.free,
            **({"accumulate": accumulate} if accumulate > 1 else {}),
            **({"groups": self._groups} if self._groups else {}),
            **({"codec": type(self._codec).__name__} if self._codec else {}),
        }

    def _deciding_settings(self, plan: Plan) -> dict[str, Any]:
        optimizers = (part.learner.optimizer for stage in self.stages for part in stage.parts)
        return {
            **self._identity(),
            "method's settings": {
                name: each
                for name, each in vars(self.method).items()
                if type(each) in (bool, int, float, str)
            },
            "plan": repr(plan),
            "cuts": self.cuts,
            "seed": self.seed,
            "deferred model": self.is_sharded and seeds(self.model),
            "clip": self._settings.recipe.clip,
            "groups": list(self._settings.recipe.groups.values()),
            "device": self.device.type,
            "precision": self._settings.bf16,
            "optimizer": [f"{type(each).__name__} {each.defaults}" for each in optimizers if each],
            "order": self.order.replayed,
            "timing_decides": self.order.decides,
        }

    def _plan(self, batch: int) -> Plan:
        clips = self._settings.recipe.clip is not None
        return self._plan_for(
            PlanContext(len(self.stages), self.delay, batch, self.seed, self.order.active(batch), clips)
        )

    def _plan_for(self, context: PlanContext) -> Plan:
        return (*self.method.plan(context), *copy_plan(context, self._copy_readers, self.method.refresh))

    def _require_whole(self) -> None:
        if self._failed:
            raise StageError("The engine stopped in the middle of a step. Load a saved state to go on.")
