"""A sweep's folder, for the launcher that writes it and the report that reads it. Needs no torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from sg.errors import UsageError
from sg.runs import RunFolder
from sg.runs.folder import exclusive, read_record
from sg.runs.migrations import latest_revision, new_names, stored_revision
from sg.runs.storage import FORMAT, to_json, write_atomically
from sg.sweeps.grammar import parse
from sg.sweeps.spec import Spec
from sg.sweeps.trials import SweepTrial, identity, renamed

MANIFEST, _ORIGINS = "sweep.json", "origins.json"


class TrialFolder(RunFolder):
    @property
    def log(self) -> Path:
        return self.path / "output.log"

    def is_finished(self) -> bool:
        return (self.summary() or {}).get("status") == "finished"

    def saved_steps(self) -> int:
        return (self.summary() or {}).get("steps", 0)

    def origins(self) -> list[dict[str, str]]:
        """The commit and the hardware of each start that trained."""
        return (read_record(self.path / _ORIGINS) or {}).get("origins", [])

    def write_origins(self, origins: list[dict[str, str]]) -> None:
        write_atomically(self.path / _ORIGINS, to_json({"format": FORMAT, "origins": origins}, indent=2))


class SweepFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()

    def manifest(self) -> dict[str, Any] | None:
        """With today's names for the keys."""
        if (manifest := read_record(self.path / MANIFEST)) is None:
            return None
        own = [self._new_names(entry) for entry in manifest["trials"]]
        shared = {old: new for names in own if names for old, new in names.items()}
        for entry, names in zip(manifest["trials"], own, strict=True):
            names = shared if names is None else names
            entry["point"] = {renamed(key, names): value for key, value in entry["point"].items()}
            entry["overrides"] = [renamed(override, names) for override in entry["overrides"]]
            # 0.1.0 did not list them, and only its overrides can tell.
            typed = [parse(override).key for override in entry["overrides"] if "${seed}" in override]
            entry["follow_seed"] = [renamed(key, names) for key in entry.get("follow_seed", typed)]
        return manifest | {"tune": [renamed(key, shared) for key in manifest["tune"]]}

    @cached_property
    def revision(self) -> int:
        """Of the sweep's first command. Trials that join later take its defaults, as they share its rows."""
        manifest = read_record(self.path / MANIFEST)
        return stored_revision(manifest, self.path) if manifest else latest_revision()

    def _new_names(self, entry: dict[str, Any]) -> dict[str, str] | None:
        """None for a trial that never started, and so has no config to go by."""
        record = self.trial(entry["folder"]).record()
        return new_names(record["config"], self.revision) if record else None

    def trial(self, name: str) -> TrialFolder:
        return TrialFolder(self.path / "trials" / name)

    def place(self, trials: list[SweepTrial]) -> list[TrialFolder]:
        """Each trial's folder. The readable part of a name changes with the swept keys; its end does not."""
        names = {path.name.rpartition("-")[2]: path.name for path in self.path.glob("trials/*")}
        return [self.trial(names.setdefault(trial.identity, trial.name)) for trial in trials]

    @contextmanager
    def claimed(self) -> Iterator[None]:
        with exclusive(self.path):
            if RunFolder(self.path).record():
                raise UsageError(f"{self.path} holds a single run. Choose another out_dir.")
            yield

    def earlier_entries(self, spec: Spec, trials: list[SweepTrial]) -> list[dict[str, Any]]:
        """The finished trials of earlier commands that belong in the same table as these."""
        return [
            entry
            for entry in (self.manifest() or {}).get("trials", [])
            if entry["point"].keys() == spec.axes.keys()
            and entry["folder"].endswith(
                identity(spec, entry["point"], entry["seed"], self._new_names(entry) or {})
            )
            and ("seed" in spec.axes or entry["seed"] == trials[0].config.seed)
            and self.trial(entry["folder"]).is_finished()
        ]

    def write_manifest(self, spec: Spec, trials: list[SweepTrial], command: list[str]) -> None:
        entries = [
            {
                "folder": folder.path.name,
                "point": trial.point,
                "seed": trial.config.seed,
                "overrides": list(trial.overrides.values()),
                "follow_seed": trial.follow_seed,
                "command": command,
            }
            for trial, folder in zip(trials, self.place(trials), strict=True)
        ]
        listed = {_slot(entry): entry for entry in entries}
        earlier = {_slot(entry): entry for entry in self.earlier_entries(spec, trials)}
        if earlier.keys() - listed.keys():
            entries = list((earlier | listed).values())
        tune = list(dict.fromkeys([*spec.tune, *spec.space]))
        manifest = {
            "format": FORMAT,
            "revision": self.revision,
            "tune": tune,
            "select": spec.select,
            "trials": entries,
        }
        write_atomically(self.path / MANIFEST, to_json(manifest, indent=1))


def _slot(entry: dict[str, Any]) -> frozenset[tuple[str, str]]:
    return frozenset(entry["point"].items())
