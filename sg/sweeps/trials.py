"""From a sweep's description to its trials, each with a checked config and a lasting name."""

import hashlib
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import product
from random import Random

from sg.errors import UsageError, unknown
from sg.runs import Config
from sg.runs.config.loader import compose_command, new_command
from sg.runs.config.schema import flatten
from sg.runs.migrations import latest_revision, new_names
from sg.runs.resume import FREE_TO_CHANGE
from sg.sweeps.grammar import MAX_TRIALS, plain
from sg.sweeps.spec import VARIANT, Settings, Spec

Point = dict[str, str]  # each swept key with its value
_MARKED_SEED = 1_928_374_655


@dataclass
class SweepTrial:
    point: Point
    overrides: dict[str, str]  # key -> the whole override
    identity: str
    config: Config
    follow_seed: list[str]  # the keys that use ${seed}, and so differ among the seeds of one row

    @property
    def name(self) -> str:
        words = [
            plain(value) if key == VARIANT else f"{key}={plain(value).rpartition('/')[2]}"
            for key, value in self.point.items()
        ]
        readable = re.sub(r"[^\w.=,-]+", "_", ",".join(words), flags=re.ASCII)[:100].lstrip(".-")
        return f"{readable or 'trial'}-{self.identity}"


def digest(overrides: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(sorted(overrides)).encode()).hexdigest()[:10]


def plan(spec: Spec, config_dir: str | None, revision: int | None = None) -> list[SweepTrial]:
    """With the defaults of a stored sweep's `revision`. Raises `UsageError` if any one config is wrong."""
    return list(map(Planner(spec, config_dir, revision).trial, points(spec)))


class Planner:
    def __init__(self, spec: Spec, config_dir: str | None, revision: int | None) -> None:
        self._spec, self._config_dir = spec, config_dir
        self._revision = latest_revision() if revision is None else revision
        self._marked: dict[tuple[str, ...], Config | None] = {}

    def trial(self, point: Point) -> SweepTrial:
        overrides, seed = overrides_at(self._spec, point), point.get("seed", "")
        marked = self._with_marked_seed(tuple(each for key, each in overrides.items() if key != "seed"))
        values = flatten(asdict(marked)) if marked else {}
        follow_seed = [key for key in values if key != "seed" and str(_MARKED_SEED) in str(values[key])]
        try:
            # Composing takes as long as a short trial, so seeds share it unless `${seed}` is used.
            if marked and seed.isdecimal() and not follow_seed:
                config = replace(marked, seed=int(seed))
            else:
                config = self._compose(list(overrides.values()))
        except UsageError as error:
            raise UsageError(f"{error}\nNo trial was started. In: {' '.join(overrides.values())}") from error
        names = new_names(asdict(config), self._revision)
        return SweepTrial(
            point, overrides, identity(self._spec, point, config.seed, names), config, follow_seed
        )

    def _compose(self, overrides: list[str]) -> Config:
        return compose_command(replace(new_command(overrides, self._config_dir), revision=self._revision))

    def _with_marked_seed(self, overrides: tuple[str, ...]) -> Config | None:
        if overrides not in self._marked:
            self._marked[overrides] = None
            with suppress(UsageError):
                self._marked[overrides] = self._compose([*overrides, f"seed={_MARKED_SEED}"])
        return self._marked[overrides]


def points(spec: Spec) -> list[Point]:
    for key in spec.tune:
        if key not in spec.axes or key == "seed":
            raise unknown("tuning key", key, [key for key in spec.axes if key != "seed"])
    if "seed" in spec.space:
        raise UsageError("Put seed in the grid: a random search selects among the values that it draws.")
    if spec.space and (spec.draws or 0) < 1:
        raise UsageError("A random search needs a number of draws: --random N, or random.trials in the file.")
    draws = spec.draws or 1 if spec.space else 1
    count = draws * math.prod(len(setting.values) for setting in spec.grid.values())
    if count > MAX_TRIALS:
        raise UsageError(f"The sweep has {count:,} trials, and the limit is {MAX_TRIALS:,}.")
    # Each draw of each key has its own generator, so that more draws or keys leave the others as they were.
    drawn = dict.fromkeys(
        tuple(setting.draw(Random(f"{spec.draw_seed} {draw} {key}")) for key, setting in spec.space.items())
        for draw in range(draws)
    )
    grid = product(*(setting.values for setting in spec.grid.values()))
    return [dict(zip(spec.axes, (*cell, *draw), strict=True)) for cell, draw in product(grid, drawn)]


def overrides_at(spec: Spec, point: Point) -> dict[str, str]:
    fixed = spec.base | _variant(spec, point) | spec.extra
    swept = {key: spec.axes[key].override(value) for key, value in point.items() if key != VARIANT}
    return {key: setting.override(setting.values[0]) for key, setting in fixed.items()} | swept


def identity(spec: Spec, point: Point, seed: int, names: dict[str, str]) -> str:
    """The same for the same overrides, in any order. Logging and the like count only where they are swept.

    `names` has the keys that were renamed since the sweep began, which count under their former names.
    """
    former = {new: old for old, new in names.items()}
    compared = {*point, *_variant(spec, point)}
    overrides = overrides_at(spec, point) | {"seed": f"seed={seed}"}
    return digest(
        renamed(override, former).lstrip("+")
        for key, override in overrides.items()
        if key in compared or shapes_results(key)
    )


def renamed(override: str, names: dict[str, str]) -> str:
    key = override.lstrip("+~").partition("=")[0]
    return override.replace(key, names.get(key, key), 1)


def shapes_results(key: str) -> bool:
    return not any(f"{key}.".startswith(f"{free}.") for free in (*FREE_TO_CHANGE, "data.root"))


def _variant(spec: Spec, point: Point) -> Settings:
    return spec.variants.get(plain(point[VARIANT]), {}) if VARIANT in point else {}
