"""Making a run's objects from its config."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import psutil
import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from sg.data import Data
from sg.data.base import Batch
from sg.engine import Engine
from sg.engine.executors import Executor
from sg.errors import UsageError, unknown
from sg.optim.roles import Parameters
from sg.partition import Balanced, Every, deferred
from sg.randomness import seeded_globals
from sg.runs.attributes import PlainAttributes
from sg.runs.config.components import build, build_factory, build_function, call
from sg.runs.config.schema import Config, Injection, ScheduleSettings
from sg.runs.folder import RunFolder
from sg.runs.rates import rate_factor

COPIES_OF_A_PARAMETER = 4  # itself, its gradient and Adam's two moments
MOST_UNSHARDED_PARAMETERS = 16_000_000  # below this, PyTorch itself takes more memory than the model


def resolve_device(name: str) -> str:
    if name == "auto":
        # Under torchrun, each rank of a host needs a GPU of its own.
        return "cuda" if torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)) else "cpu"
    kind, _, index = name.partition(":")
    if name != "cpu" and not (kind == "cuda" and (name == kind or index.isdecimal())):
        raise unknown("device", name, ["auto", "cpu", "cuda", "cuda:0"])
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise UsageError(f"device={name} is not available: PyTorch sees {torch.cuda.device_count()} GPUs.")
    return name


def build_data(config: Config) -> Data:
    with seeded_globals("data"):
        data = build("data", config.data)
    if not isinstance(data, Data):
        raise UsageError(f"data._target_ must return an sg.data.Data, not a {type(data).__name__}.")
    return data


def build_model(config: Config, data: Data) -> nn.Module:
    known = {} if data.tokenizer is None else {"tokenizer": data.tokenizer}
    with seeded_globals(config.seed, "model"):
        model = build(
            "model", config.model, input_shape=data.input_shape, num_outputs=data.num_outputs, **known
        )
    if not isinstance(model, nn.Module):
        raise UsageError(f"model._target_ must return a torch.nn.Module, not a {type(model).__name__}.")
    return model


def training_batches(config: Config, data: Data, start: int) -> Iterator[Batch]:
    batch_size = config.train.batch_size
    return data.train.training_batches(batch_size, seed=config.seed, start=start, device=config.device)


def build_executor(config: Config) -> Executor | None:
    """None leaves the choice to the engine."""
    return build("executor", config.executor) if config.executor else None


def build_engine(config: Config, data: Data, executor: Executor | None = None) -> Engine:
    return build_engine_and_state(config, data, executor)[0]


def build_engine_and_state(
    config: Config, data: Data, executor: Executor | None
) -> tuple[Engine, PlainAttributes]:
    example = next(training_batches(config, data, 0))
    optimizer = build_factory("optim", config.optim)
    is_constant = config.lr_schedule.kind == "constant" and not config.lr_schedule.warmup
    samples = [nn.Parameter(torch.zeros(2, 2)) for _ in range(2)]
    call("optim", optimizer, Parameters(samples, {samples[0]}))  # a bad setting is refused here, by name
    executor = executor or build_executor(config)
    with ExitStack() as contexts:
        contexts.enter_context(seeded_globals(config.seed, "engine"))
        may_shard = executor is not None and executor.ranks > 1 and config.train.shard is not False
        if not may_shard:
            contexts.enter_context(_parameters_within_memory(torch.device(config.device)))
        model = _deferred_if_large(config, data) if may_shard else build_model(config, data)
        loss = None if config.loss is None else build_function("loss", config.loss)
        state = PlainAttributes(config.device, model=model, loss=loss)
        engine = Engine(
            model,
            _cut_rule(config.injection),
            example=example,
            method=build("method", config.method, predictor=_predictors(config)),
            loss=loss,
            num_classes=None if data.task == "regression" else data.num_outputs,
            optimizer=optimizer,
            lr_schedule=None if is_constant else partial(rate_factor, config.lr_schedule),
            groups=list(config.groups.values()),
            clip=config.train.clip,
            accumulate=config.train.accumulate,
            codec=_codec(config.train.codec),
            delay=config.schedule.delay,
            free_running=_order(config.schedule),
            executor=executor or "auto",
            device=config.device,
            precision=config.train.precision,
            kernels=config.train.kernels,
            tied=config.injection.tied,
            seed=config.seed,
            trace=config.train.trace,
        )
    state.mark_start()
    return engine, state


class _LargeModel(BaseException):
    """No constructor's own handler should catch it."""


def _deferred_if_large(config: Config, data: Data) -> nn.Module:
    sizes: dict[int, int] = {}

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        sizes[id(parameter)] = 0 if nn.parameter.is_lazy(parameter) else parameter.numel()
        if sum(sizes.values()) > MOST_UNSHARDED_PARAMETERS:
            raise _LargeModel

    if not config.train.shard:
        with suppress(_LargeModel), register_module_parameter_registration_hook(count):
            model = build_model(config, data)
            # The hook misses copied layers.
            if (
                sum(each.numel() for each in model.parameters() if not nn.parameter.is_lazy(each))
                <= MOST_UNSHARDED_PARAMETERS
            ):
                return model
            del model
    return deferred(partial(build_model, config, data))


def _codec(name: str | None) -> Any:
    return build_function("train.codec", name) if name and "." in name else name


def _cut_rule(injection: Injection) -> list[str] | Every | Balanced:
    if injection.every is not None:
        return Every(injection.every, injection.skips)
    if injection.stages is not None:
        return Balanced(injection.stages, injection.skips, injection.count_predictors)
    assert injection.after is not None
    return injection.after


def _order(schedule: ScheduleSettings) -> bool | list[str]:
    return schedule.free_running if schedule.replay is None else RunFolder(schedule.replay).order()


def _predictors(config: Config) -> Any:
    default = build_factory("predictor", config.predictor)
    special = {cut: build_factory(f"predictor_at.{cut}", node) for cut, node in config.predictor_at.items()}
    return {**special, "*": default} if special else default


@contextmanager
def _parameters_within_memory(device: torch.device) -> Iterator[None]:
    """Count each parameter as it is made: before it is initialised, and so before it takes up memory."""
    on_gpu = device.type == "cuda"
    limit = torch.cuda.get_device_properties(device).total_memory if on_gpu else psutil.virtual_memory().total
    refusal = f"The model and its predictors are too large to train in the {limit / 1e9:.1f} GB of {device}."
    counted: set[int] = set()
    needed = 0

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal needed
        if id(parameter) in counted or parameter.is_meta or nn.parameter.is_lazy(parameter):
            return
        counted.add(id(parameter))
        needed += parameter.nbytes * COPIES_OF_A_PARAMETER
        if needed > limit:
            raise UsageError(f"{refusal} With gradients and moments they need over {needed / 1e9:.1f} GB.")

    with register_module_parameter_registration_hook(count):
        try:
            yield
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
                raise UsageError(refusal) from error
            raise
