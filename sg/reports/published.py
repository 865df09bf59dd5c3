"""Values from a paper, to show beside ours."""

from dataclasses import dataclass
from pathlib import Path

from sg.errors import UsageError
from sg.reports.selection import Group
from sg.runs.config.schema import flatten
from sg.sweeps.grammar import plain, spell
from sg.sweeps.spec import read_mapping, shaped


@dataclass
class Published:
    source: str
    metric: str
    entries: list[tuple[dict[str, str], float]]

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for labels, _ in self.entries for key in labels))

    def value(self, group: Group) -> float | None:
        values = {value for labels, value in self.entries if labels.items() <= group.labels.items()}
        if len(values) > 1:
            raise UsageError(f"The published file has several values for {group.labels}: {sorted(values)}.")
        return values.pop() if values else None


def read_published(file: Path) -> Published:
    content = read_mapping(file, ("source", "metric", "values"))
    entries = []
    for entry in shaped(content.get("values"), list, f"'values' in {file}"):
        labels = flatten(shaped(entry, dict, f"Each of the values in {file}"))
        value = labels.pop("value", None)
        # Between braces, YAML reads "value: 1,8" as the value 1 and a key 8.
        if type(value) not in (int, float) or any(key.isdecimal() for key in labels):
            raise UsageError(f"In {file}, {entry} needs a number with a decimal point, as in 'value: 1.8'.")
        entries.append(({key: plain(spell(label)) for key, label in labels.items()}, value))
    return Published(
        shaped(content.get("source"), str, f"'source' in {file}"),
        shaped(content.get("metric", "test_error"), str, f"'metric' in {file}"),
        entries,
    )
