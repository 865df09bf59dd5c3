"""The runs that some folders hold, and the keys that tell them apart."""

from collections import defaultdict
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
# Settings that no config has.
CONTENTS, _PARAMETERS, _SCORED_AT = "data_contents", "model_parameters", "scored_at"
_INTERVAL = "train.eval_every"  # counts only where it gave the candidates for a best step
_AT_THE_END = (_PARAMETERS, _SCORED_AT, _INTERVAL)
# A sweep leaves these to the machine that gets the trial. They change only the rounding.
_CHOSEN_BY_THE_MACHINE = ("device", "train.kernels")


@dataclass
class Run:
    folder: TrialFolder
    seed: int
    settings: dict[str, str]
    command: list[str] | None = None
    summary: dict[str, Any] = field(init=False)  # with dotted names
    record: dict[str, Any] = field(init=False)  # empty until the run starts

    def __post_init__(self) -> None:
        self.summary = flatten(self.folder.summary() or {})
        self.record = self.folder.record() or {}

    @property
    def finished(self) -> bool:
        return self.summary.get("status") == "finished"

    @property
    def config(self) -> dict[str, Any]:
        return flatten(self.record.get("config", {}))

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
    _complete_settings(sources)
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
        run = Run(sweep.trial(entry["folder"]), entry["seed"], settings, entry["command"])
        # The same overrides mean something else once an experiment file or the data has changed.
        for key, value in _as_trained(run, entry["follow_seed"]).items():
            is_reference = "${" in settings.get(key, "") and key not in entry["point"]
            if is_reference or key not in (*settings, *_CHOSEN_BY_THE_MACHINE):
                settings[key] = value
        sources.runs.append(run)
        sources.keys += [key for key in entry["point"] if key not in (*sources.keys, "seed")]
    sources.tune += [key for key in manifest["tune"] if key not in sources.tune]


def _single_run(folder: TrialFolder, name: str) -> Run:
    run = Run(folder, (folder.record() or {})["config"]["seed"], {})
    run.settings = _as_trained(run, []) | {_FOLDER: name}
    return run


def _as_trained(run: Run, follow_seed: list[str]) -> dict[str, str]:
    """All that the run recorded and that shapes its result, but for what comes with its seed."""
    config = run.config
    kinds = {
        key.removesuffix("._target_"): str(value).rpartition(".")[2].lower()
        for key, value in config.items()
        if key.endswith("._target_")
    }
    values = {key: plain(spell(value)) for key, value in config.items() if key not in follow_seed}
    settings = {key: value for key, value in (kinds | values).items() if shapes_results(key)}
    seeded = {key.partition(".")[0] for key in follow_seed}
    if "data_fingerprint" in run.record and "data" not in seeded:
        settings[CONTENTS] = run.record["data_fingerprint"][:8]
    if "engine.model_parameters" in run.summary and not seeded & {"data", "model"}:
        settings[_PARAMETERS] = f"{run.summary['engine.model_parameters']:,}"
    if run.finished and "best_step" not in run.summary:
        settings[_SCORED_AT] = "last step"
    elif run.finished and run.summary["best_step"] != run.summary["steps"]:
        settings[_SCORED_AT] = "best step"
        settings[_INTERVAL] = str(config.get(_INTERVAL, UNSET))
    return settings


def _complete_settings(sources: Sources) -> None:
    """What a run has not yet recorded is taken from another of its seeds, so that it counts in their row."""
    rows = defaultdict(list)
    for run in sources.runs:
        given = [*sources.keys, _FOLDER] if run.command else run.settings.keys() - {"seed", _FOLDER}
        rows[frozenset((key, run.settings.get(key)) for key in given if key not in _AT_THE_END)].append(run)
    for runs in rows.values():
        of_the_row: dict[str, str] = {}
        of_a_command: dict[str, dict[str, str]] = defaultdict(dict)
        for run in runs:
            of_the_row |= run.settings
            of_a_command[str(run.command)] |= run.settings if run.record else {}
        for run in runs:
            others = of_the_row | of_a_command[str(run.command)]
            run.settings |= {key: others[key] for key in others if not _knows(run, key)}


def _knows(run: Run, key: str) -> bool:
    """Whether a missing value means that the run has no such setting."""
    return key in run.settings or (bool(run.record) and key not in _AT_THE_END)


def _add_keys_that_differ(sources: Sources) -> None:
    """Runs with other settings are never averaged. A key that splits no group is left out."""
    runs, keys = sources.runs, sources.keys

    def splits(among: list[Run], key: str, alike: Sequence[str]) -> bool:
        return len({run.at([*alike, key]) for run in among}) > len({run.at(alike) for run in among})

    found = dict.fromkeys(key for run in runs for key in run.settings if key not in ("seed", _FOLDER))
    # Causes before their effects, so that a row is named for its width and not for its parameters.
    for key in sorted(found, key=lambda key: key in (CONTENTS, *_AT_THE_END)):
        among = [run for run in runs if _knows(run, key)]
        # Rows that name the same data are compared as if they had it, even though they are not averaged.
        data_changed = key == CONTENTS and splits(among, key, [k for k in found if k.split(".")[0] == "data"])
        if data_changed or splits(among, key, keys):
            keys.append(key)
    repeats_a_seed = len({(run.at(keys), run.seed) for run in runs}) < len(runs)
    if repeats_a_seed or splits([run for run in runs if run.command], _FOLDER, keys):
        keys.append(_FOLDER)
