"""A record of a run's first steps, which a resume trains again.

It shows edits that no output in evaluation mode does: to dropout, a backward pass, an optimiser, a predictor.
"""

import logging
from collections.abc import Callable
from dataclasses import asdict
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from sg.data import Data
from sg.engine import Engine
from sg.runs.assembly import training_batches
from sg.runs.behaviour import sample_of
from sg.runs.config import Config
from sg.runs.config.schema import flatten
from sg.runs.plain_data import same
from sg.trees import map_tensors, tensors_in

log = logging.getLogger(__name__)
STEPS = 4
_TOLERANCE = 1e-2  # of the weights' movement, so that a rewrite which only rounds otherwise passes


def trains_with_own_code(config: Config) -> bool:
    paths = [
        path for key, path in flatten(asdict(config)).items() if key == "loss" or key.endswith("_target_")
    ]
    return any(path and not path.startswith(("sg.", "torch.")) for path in paths)


def weight_sample(engine: Engine) -> Tensor:
    saved = engine.model.state_dict()
    names = [name for name, _ in engine.model.named_parameters() if name in saved]
    return torch.cat([sample_of(weight, 64) for _, weight in engine.model_entries(names)])


def difference(
    record: dict[str, Any], config: Config, data: Data, engine: Engine, restart: Callable[[], object]
) -> str | None:
    """What trains otherwise than in `record`. The engine is at step 0, and `restart` takes it back there."""
    if not same(weight_sample(engine), record["start"]):  # the initialisation no longer matters
        return None

    def fetch() -> list[Any]:
        batches = islice(training_batches(config, data, 0), record["steps"])
        return [map_tensors(torch.clone, batch) for batch in batches]

    def trained(batches: list[Any]) -> Tensor:
        restart()
        engine.run(map_tensors(torch.clone, batches), len(batches), stop=lambda: False)
        return weight_sample(engine)

    def matches(weights: Tensor) -> bool:
        return bool((weights - record["end"]).norm() <= _TOLERANCE * (record["end"] - record["start"]).norm())

    batches = fetch()
    first, second = trained(batches), trained(batches)
    if same(first, record["end"]) and not matches(second):
        return "a global variable or other hidden state"
    if matches(first):
        return None
    if same(first, second) and same(tensors_in(batches), tensors_in(fetch())):
        return "training, or what it is given,"
    log.warning("This run does not repeat itself from its seed, so it cannot resume exactly.")
    return None
