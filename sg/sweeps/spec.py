"""What a sweep is to run, from its file and its command line."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sg.errors import UsageError, unknown
from sg.runs.config.files import read_yaml
from sg.runs.config.schema import flatten
from sg.sweeps.commas import require_clear_commas, require_clear_commas_in_file, require_whole_value
from sg.sweeps.grammar import Setting, parse, plain, spell

VARIANT = "variant"
Settings = dict[str, Setting]
_SECTIONS = ("overrides", "grid", "variants", "random", "tune", "select", "resources")
_SHAPES = {dict: "'key: value' lines", list: "a list", str: "text", int: "a whole number"}


@dataclass
class Spec:
    base: Settings = field(default_factory=dict)
    variants: dict[str, Settings] = field(default_factory=dict)
    grid: Settings = field(default_factory=dict)
    space: Settings = field(default_factory=dict)  # the keys of the random search
    extra: Settings = field(default_factory=dict)  # from the command line, and above all the others
    draws: int | None = None
    draw_seed: int = 0
    tune: list[str] = field(default_factory=list)
    select: str | None = None
    resources: dict[str, Any] = field(default_factory=dict)

    @property
    def axes(self) -> Settings:
        return self.grid | self.space

    def take(self, name: str) -> str | None:
        """Remove a key that is the sweep's own, and return its value."""
        if name in self.axes or any(name in variant for variant in self.variants.values()):
            raise UsageError(f"A sweep has one {name}.")
        given = [settings.pop(name) for settings in (self.base, self.extra) if name in settings]
        return plain(given[-1].values[0]) if given else None

    def apply(self, overrides: Sequence[str]) -> None:
        """Add the command line. Its values for a key replace those of the file."""
        for key, setting in _settings(list(overrides), "the command line").items():
            if setting.interval or (key in self.space and setting.varies):
                self.grid.pop(key, None)
                self.space[key] = setting
            elif key == VARIANT:
                self._choose_variants(setting)
            elif setting.varies or key in self.axes:
                if self.space.pop(key, None):
                    self.tune.append(key)
                self.grid[key] = setting
            else:
                self.extra[key] = setting

    def _choose_variants(self, setting: Setting) -> None:
        if not self.variants:
            raise UsageError("variant= chooses among the variants of a sweep file, and there are none.")
        for name in map(plain, setting.values):
            if name not in self.variants:
                raise unknown(VARIANT, name, self.variants)
        self.grid[VARIANT] = Setting(VARIANT, "", tuple(spell(plain(value)) for value in setting.values))


def read_mapping(file: Path, keys: Iterable[str]) -> dict[str, Any]:
    if not file.is_file():
        raise UsageError(f"There is no file '{file}'.")
    try:
        text, parsed = read_yaml(file)
        content = OmegaConf.to_container(parsed)
    except OmegaConfBaseException as error:
        raise UsageError(f"{file}: {str(error).splitlines()[0]}") from error
    require_clear_commas_in_file(file, text)
    if not content:
        raise UsageError(f"{file} sets nothing.")
    return _section(content, str(file), keys)


def shaped[T](value: object, shape: type[T], where: str) -> T:
    if type(value) is not shape:
        raise UsageError(f"{where} must be {_SHAPES[shape]}, not {value!r}.")
    return value


def read_spec(file: Path) -> Spec:
    content = read_mapping(file, _SECTIONS)
    random = _section(content.get("random", {}), "random", ("trials", "seed", "space"))
    spec = Spec(
        base=_settings(content.get("overrides", []), "overrides"),
        grid=_axes(content.get("grid", {}), "grid"),
        space=_axes(random.get("space", {}), "random.space"),
        draws=shaped(random["trials"], int, "random.trials") if "trials" in random else None,
        draw_seed=shaped(random.get("seed", 0), int, "random.seed"),
        tune=[shaped(key, str, "A key in tune") for key in shaped(content.get("tune", []), list, "tune")],
        select=shaped(content["select"], str, "select") if "select" in content else None,
        resources=shaped(content.get("resources", {}), dict, "resources"),
    )
    for name, overrides in shaped(content.get("variants", {}), dict, "variants").items():
        if type(name) not in (str, int):
            raise UsageError(f"YAML reads a variant's name as {name}. Put it in quotes.")
        spec.variants[str(name)] = _settings(overrides or [], f"variants.{name}")
    if VARIANT in spec.axes:
        raise UsageError("List variants under 'variants', each with its overrides. They join the grid.")
    if spec.variants:
        spec.grid = {VARIANT: Setting(VARIANT, "", tuple(map(spell, spec.variants)))} | spec.grid
    _require_one_place_for_each_key(spec)
    return spec


def _require_one_place_for_each_key(spec: Spec) -> None:
    for settings in (spec.base, *spec.variants.values()):
        for key, setting in settings.items():
            if setting.varies:
                raise UsageError(f"{key} has several values. Move it to 'grid' or 'random.space'.")
            if settings is not spec.base and key in spec.axes:
                raise UsageError(f"{key} is both swept and set by a variant. Remove one of the two.")
    for key, setting in spec.grid.items():
        if setting.interval or key in spec.space:
            raise UsageError(f"{key} belongs either in 'grid', as a list, or in 'random.space'.")


def _section(content: object, where: str, keys: Iterable[str]) -> dict[str, Any]:
    section = shaped(content, dict, where)
    for key in section:
        if key not in keys:
            raise unknown(f"key in {where}:", str(key), keys)
    return {key: value for key, value in section.items() if value is not None}


def _settings(lines: object, where: str) -> Settings:
    settings = {}
    for line in shaped(lines, list, where):
        require_clear_commas(shaped(line, str, f"Each key=value in {where}"), f"'{line}' of {where}")
        setting = parse(line)
        settings[setting.key] = setting
    return settings


def _axes(content: object, where: str) -> Settings:
    lines = []
    for key, values in flatten(shaped(content, dict, where)).items():
        if values is None or values == []:
            raise UsageError(f"{key} in {where} has no values.")
        listed = values if isinstance(values, list) else [values]
        for value in listed:
            require_whole_value(value, f"{key} of {where}")
        lines.append(f"{key}={values if isinstance(values, str) else ','.join(map(spell, listed))}")
    return _settings(lines, where)
