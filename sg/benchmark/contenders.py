"""Who takes part, and the check that sg's fast paths give the reference's numbers."""

import warnings
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from sg import methods
from sg.benchmark import baselines
from sg.benchmark.workload import EngineTrainer, Trainer, Workload, command_line, own_loop_step
from sg.engine import executors
from sg.kernels import cpu_has_bf16
from sg.optim import muon

ENGINE, PEER, PLAIN, COMMAND = "sg.Engine", "dni-pytorch", "plain DNI", "sg.train"
# Other kernels round otherwise, which a deep network soon amplifies. CPU graphs start later, but are exact.
_CHECKED_STEPS, _CHECKED_GRAPH_STEPS = 6, 16
_TOLERANCES = {"exact": 0.0, "fp32": 0.01, "bf16": 0.1}

METHODS: dict[str, Callable[[], methods.Method]] = {
    "backprop": methods.Backprop,
    "frozen": methods.Frozen,
    "dni": methods.DNI,
    "dni, backprop_mix=0.5": lambda: methods.DNI(backprop_mix=0.5),
    "sg_prop": methods.SGProp,
    "critic": lambda: methods.Sobolev(gradient_weight=0.0),
    "sobolev": methods.Sobolev,
    "sparse": methods.Sparse,
    "unlocked": methods.Unlocked,
    "local": methods.Local,
    "corrected": methods.Corrected,
    "delayed": methods.Delayed,
    "delayed, recompute=true": lambda: methods.Delayed(recompute=True),
    "dfa": methods.DFA,
}


def load_peer() -> Any:
    """koz4k/dni-pytorch's module, if it is on the path."""
    # It uses names that PyTorch has deprecated.
    warnings.filterwarnings("ignore", module="dni")
    return import_module("dni") if find_spec("dni") else None


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported()
    return cpu_has_bf16()


def engine_options(device: torch.device) -> dict[str, dict[str, Any]]:
    """The engine's paths. Executors hold state, so each call makes new ones."""
    options: dict[str, dict[str, Any]] = {ENGINE: {}, f"{ENGINE}, serial": {"executor": "serial"}}
    if device.type == "cuda":
        options[f"{ENGINE}, eager streams"] = {"executor": executors.Streams(graphs=False)}
        options[f"{ENGINE}, graphs on one stream"] = {"executor": executors.Streams(concurrent=False)}
    else:
        options[f"{ENGINE}, no graphs"] = {"executor": executors.Threads(graphs=False)}
    if has_bf16(device):
        options[f"{ENGINE}, bf16"] = {"precision": "bf16"}
    return options


def contenders(workload: Workload) -> dict[str, Trainer]:
    def engine(**options: Any) -> Trainer:
        return EngineTrainer(workload.engine(**options), workload.batches())

    found = {name: engine(**options) for name, options in engine_options(workload.device).items()}
    if find_spec("hydra"):
        found[COMMAND] = command_line(workload)
    found["sg.decouple"] = workload.looping(own_loop_step(workload))
    found["model and predictors apart"] = baselines.model_and_predictors(workload)
    found[PLAIN] = baselines.plain_dni(workload)
    if dni := load_peer():
        found[PEER] = baselines.dni_pytorch(workload, dni)
        if has_bf16(workload.device):
            found[f"{PEER}, bf16 autocast"] = baselines.dni_pytorch(workload, dni, bf16=True)
    found["backprop, eager"] = baselines.backprop(workload)
    found["backprop, tuned"] = engine(after=[], method=methods.Backprop())
    if has_bf16(workload.device):
        found["backprop, tuned, bf16"] = engine(after=[], method=methods.Backprop(), precision="bf16")
    return found


def method_contenders(workload: Workload) -> dict[str, Trainer]:
    return {
        f"method={name}": EngineTrainer(workload.engine(method=make()), workload.batches())
        for name, make in METHODS.items()
    }


def recipe_contenders(workload: Workload) -> dict[str, Trainer]:
    """The default method with one setting at a time."""
    recipes: dict[str, dict[str, Any]] = {
        "default": {},
        "clip=1": {"clip": 1.0},
        "accumulate=4": {"accumulate": 4},
        "groups": {"groups": [{"params": "vectors", "lr": 1e-4}]},
        "Muon": {"optimizer": muon},
        "codec=int8": {"codec": "int8"},
    }
    return {
        name: EngineTrainer(workload.engine(method=methods.DNI(), **options), workload.batches())
        for name, options in recipes.items()
    }


def checks(workload: Workload) -> dict[str, dict[str, Any]]:
    """For each path, how far its first losses stray from eager, serial steps with default kernels."""

    def losses(steps: int = _CHECKED_STEPS, **options: Any) -> torch.Tensor:
        with workload.engine(**options) as engine:
            return torch.tensor(engine.run(workload.batches(), steps)["loss"])

    def verdict(found: torch.Tensor, expected: torch.Tensor, precision: str = "fp32") -> dict[str, Any]:
        gap = ((found - expected).abs() / expected).max().item()
        return {"largest_relative_gap": gap, "passed": gap <= _TOLERANCES[precision]}

    reference = losses(executor=executors.Serial(graphs=False), kernels="default")
    results = {
        name: verdict(losses(**options), reference, options.get("precision", "fp32"))
        for name, options in engine_options(workload.device).items()
    }
    if workload.device.type == "cpu":
        found, eager = (losses(_CHECKED_GRAPH_STEPS, executor=executors.Serial(on)) for on in (True, False))
        results["CPU graphs"] = verdict(found, eager, "exact")
    step, batches = own_loop_step(workload), workload.batches()
    own = torch.stack([step(*next(batches)) for _ in range(_CHECKED_STEPS)]).cpu()
    results["sg.decouple"] = verdict(
        own, losses(executor=executors.Serial(graphs=False), kernels="default", delay=0)
    )
    return results
