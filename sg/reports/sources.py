"""The runs that some folders hold, and the keys that tell them apart."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sg.errors import UsageError
from sg.runs.config.schema import flatten
from sg.sweeps.folder import SweepFolder, TrialFolder
from sg.sweeps.grammar import parse, plain, spell
from sg.sweeps.trials import shapes_results

UNSET, _FOLDER = "-", "folder"


@dataclass
class Run:
    folder: TrialFolder
    seed: int
    settings: dict[str, str]
    command: list[str] | None = None
    summary: dict[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        self.summary = self.folder.summary() or {}

    @property
    def finished(self) -> bool:
        return self.summary.get("status") == "finished"

    def at(self, keys: Sequence[str]) -> tuple[str, ...]:
        return tuple(self.settings.get(key, UNSET) for key in keys)


@dataclass
class Sources:
    runs: list[Run] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)  # runs that agree in these differ only in their seed
    tune: list[str] = field(default_factory=list)
    select: str | None = None


def read_sources(paths: Sequence[Path]) -> Sources:
    sources = Sources()
    found = list(dict.fromkeys(each.resolve() for path in paths for each in _find(path.expanduser())))
    criteria = set()
    for path in found:
        name = path.name
        if sum(other.name == name for other in found) > 1:
            name = f"{path.parent.name}/{name} ({found.index(path) + 1})"
        if manifest := SweepFolder(path).manifest():
            _add_sweep(sources, SweepFolder(path), manifest, name)
            criteria |= {manifest["select"]} if manifest["tune"] else set()
        else:
            sources.runs.append(_single_run(TrialFolder(path), name))
    # Sweeps that disagree leave it to the default, or to --select.
    sources.select = criteria.pop() if len(criteria) == 1 else None
    _add_keys_that_differ(sources)
    return sources


def _find(path: Path) -> list[Path]:
    if not path.is_dir():
        raise UsageError(f"There is no folder '{path}'.")
    if _holds_results(path):
        return [path]
    inside = sorted(filter(_holds_results, path.glob("*/")), key=lambda each: (len(each.name), each.name))
    if not inside:
        raise UsageError(f"{path} holds no run and no sweep.")
    return inside


def _holds_results(path: Path) -> bool:
    return bool(SweepFolder(path).manifest() or TrialFolder(path).record())


def _add_sweep(sources: Sources, sweep: SweepFolder, manifest: dict[str, Any], name: str) -> None:
    for entry in manifest["trials"]:
        fixed = {
            each.key: each.values[0] for each in map(parse, entry["overrides"]) if shapes_results(each.key)
        }
        settings = {key: plain(value) for key, value in (fixed | entry["point"]).items()} | {_FOLDER: name}
        sources.runs.append(Run(sweep.trial(entry["folder"]), entry["seed"], settings, entry["command"]))
        sources.keys += [key for key in entry["point"] if key not in (*sources.keys, "seed")]
    sources.tune += [key for key in manifest["tune"] if key not in sources.tune]


def _single_run(folder: TrialFolder, name: str) -> Run:
    config = flatten((folder.record() or {})["config"])
    kinds = {
        key.removesuffix("._target_"): value.rpartition(".")[2].lower()
        for key, value in config.items()
        if key.endswith("._target_")
    }
    values = {key: plain(spell(value)) for key, value in config.items()}
    settings = {key: value for key, value in (kinds | values).items() if shapes_results(key)}
    return Run(folder, config["seed"], settings | {_FOLDER: name})


def _add_keys_that_differ(sources: Sources) -> None:
    """Runs with other settings are never averaged. A key that splits no group is left out."""
    runs, keys = sources.runs, sources.keys

    def splits(among: list[Run], key: str) -> bool:
        return len({run.at([*keys, key]) for run in among}) > len({run.at(keys) for run in among})

    for key in dict.fromkeys(key for run in runs for key in run.settings):
        if key not in ("seed", _FOLDER) and splits(runs, key):
            keys.append(key)
    repeats_a_seed = len({(run.at(keys), run.seed) for run in runs}) < len(runs)
    if repeats_a_seed or splits([run for run in runs if run.command], _FOLDER):
        keys.append(_FOLDER)
