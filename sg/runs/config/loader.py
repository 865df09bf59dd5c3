"""Hydra's composition, made strict. This leans on Hydra's internals, hence the narrow version pin."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, cast

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import CachingConfigRepository, IConfigRepository
from hydra._internal.defaults_list import create_defaults_list
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.default_element import ResultDefault
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType
from hydra.core.utils import setup_globals
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from sg.errors import UsageError, unknown
from sg.runs.config.components import check_component, check_function
from sg.runs.config.files import BUILT_IN, ConfigFolder, is_experiment
from sg.runs.config.messages import as_usage_errors
from sg.runs.config.schema import COMPONENTS, CUT_RULES, GROUPS, Command, Config, Node, flatten, to_config
from sg.runs.migrations import latest_revision, upgraded, with_defaults_of

log = logging.getLogger(__name__)
PRIMARY = "config"
_BUILT_IN_PROVIDER = "main"


def compose(overrides: Sequence[str] = (), config_dir: str | Path | None = None) -> Config:
    """The checked config for command-line overrides. `config_dir` holds the user's own groups."""
    return compose_command(new_command(overrides, config_dir))


def new_command(overrides: Sequence[str], config_dir: str | Path | None) -> Command:
    folder = None if config_dir is None else Path(config_dir).absolute()
    return Command(tuple(overrides), folder, latest_revision())


def compose_command(command: Command) -> Config:
    for override in command.overrides:
        if override.lstrip("+~").startswith(("hydra.", "hydra/")) and "hydra.searchpath=" not in override:
            raise UsageError(f"'{override}' only applies with --multirun. A run's folder is set by out_dir.")
    loader = Loader(command.config_dir, command.revision)
    composed = loader.load_configuration(PRIMARY, list(command.overrides), RunMode.RUN)
    # The user's own file for a built-in `_target_` lacks the arguments that were added since.
    return to_config(upgraded(job_values(composed), command.revision), command)


def job_values(composed: DictConfig) -> Node:
    job = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
    return cast(Node, OmegaConf.to_container(job, resolve=True, throw_on_missing=True))


class _FolderAtRevision(ConfigFolder):
    def __init__(self, provider: str, path: str, revision: int) -> None:
        super().__init__(provider, path)
        self._revision = revision

    def load_config(self, config_path: str) -> ConfigResult:
        loaded = super().load_config(config_path)
        if self.provider != _BUILT_IN_PROVIDER or self._revision == latest_revision():
            return loaded
        today = cast(Node, OmegaConf.to_container(loaded.config))
        earlier = with_defaults_of(self._revision, config_path.removesuffix(".yaml"), today)
        return replace(loaded, config=OmegaConf.create(earlier))


class Loader(ConfigLoaderImpl):
    """Checks each config that it composes, so `--multirun` refuses a bad job before it starts any."""

    def __init__(self, config_dir: str | Path | None, revision: int) -> None:
        self._revision = revision
        version.setbase("1.3")
        setup_globals()
        search_path = create_config_search_path(str(BUILT_IN))
        if config_dir is not None:
            if not Path(config_dir).is_dir():
                raise UsageError(f"The config folder '{config_dir}' does not exist.")
            search_path.prepend("user", str(Path(config_dir).resolve()), SearchPathQuery(provider="schema"))
        super().__init__(search_path)

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        with as_usage_errors(self.repository):
            composed = self._load_configuration_impl(
                config_name, overrides, run_mode, from_shell, validate_sweep_overrides
            )
            if run_mode == RunMode.RUN:
                checked = asdict(self._check(job_values(composed)))
                with open_dict(composed):
                    composed.update(checked)
            return composed

    def _parse_overrides_and_create_caching_repo(
        self, config_name: str | None, overrides: list[str]
    ) -> tuple[list[Override], CachingConfigRepository]:
        parsed, repo = super()._parse_overrides_and_create_caching_repo(config_name, overrides)
        sources = repo.get_sources()
        sources[:] = [
            _FolderAtRevision(s.provider, s.path, self._revision) if s.scheme() == "file" else s
            for s in sources
        ]
        repo.cache.clear()  # Hydra has read the primary config with its own reader
        for override in parsed:
            key = override.key_or_group
            if key in GROUPS and (override.is_delete() or override.value() is None):
                raise UsageError(
                    f"A run needs its {key}. Choose from: {', '.join(repo.get_group_options(key))}"
                )
            sets_value = not (override.is_hydra_override() or repo.group_exists(key))
            if sets_value and override.type == OverrideType.CHANGE:
                # Every key is checked afterwards. Hydra's own refusal recommends the + that hides a typo.
                override.type = OverrideType.FORCE_ADD
        self._repo = repo
        self._overridden = {override.key_or_group for override in parsed if not override.is_delete()}
        return parsed, repo

    def _compose_config_from_defaults_list(
        self, defaults: list[ResultDefault], repo: IConfigRepository
    ) -> DictConfig:
        hydras = [default for default in defaults if str(default.config_path).startswith("hydra/")]
        composed = super()._compose_config_from_defaults_list(hydras, repo)
        chosen = _choices(defaults)
        self._built_in: dict[str, Node | None] = {}
        for default in defaults:
            if default in hydras:
                continue
            path, package = str(default.config_path), default.package
            body, is_built_in = self._read(path)
            if package in COMPONENTS:
                inherited = self._built_in.get(package, {})
                self._built_in[package] = inherited | body if is_built_in and inherited is not None else None
            if is_experiment(path):
                self._drop_settings_of_swapped_groups(path, body, chosen)
            for part in reversed(package.split(".") if package else []):
                body = {part: body}
            _clear_replaced_settings(composed, set(flatten(body)))
            composed.merge_with(body)
        _clear_replaced_settings(composed, self._overridden)
        return composed

    def _read(self, path: str) -> tuple[Node, bool]:
        """A file's own keys, and whether it comes with sg."""
        folders = [source for source in self._repo.get_sources() if isinstance(source, ConfigFolder)]
        files = list(dict.fromkeys(folder.file(path) for folder in folders if folder.is_config(path)))
        if len(files) > 1:
            raise UsageError(f"{files[1]} has the same name as {files[0]}, which would hide it. Rename it.")
        loaded = self._repo.load_config(path)
        assert loaded is not None
        body = cast(Node, OmegaConf.to_container(loaded.config))
        body.pop("defaults", None)
        for group in GROUPS if is_experiment(path) else ():
            if not isinstance(body.get(group, {}), dict):
                raise UsageError(
                    f"In {path}, '{group}:' needs keys under it. To choose an option, "
                    f"put '- override /{group}: {body[group] or 'NAME'}' under 'defaults:'."
                )
        return body, loaded.provider == _BUILT_IN_PROVIDER

    def _drop_settings_of_swapped_groups(self, path: str, body: Node, chosen: dict[str, str]) -> None:
        """An experiment's settings for a group belong to the option that it was written for."""
        alone = OverridesParser.create().parse_overrides([f"+experiment='{path.partition('/')[2]}'"])
        intended = _choices(create_defaults_list(self._repo, PRIMARY, alone, True, True).defaults)
        for group in COMPONENTS:
            if group in body and intended.get(group) != chosen.get(group):
                keys = ", ".join(flatten({group: body.pop(group)}))
                log.warning("Left out %s, which %s sets for %s.", keys, path, intended.get(group))

    def _check(self, values: Node) -> Config:
        config = to_config(values)
        for group in COMPONENTS:
            check_component(group, getattr(config, group), self._built_in.get(group))
        config.predictor_at = dict(self._predictors(config.predictor_at))
        if config.loss is not None:
            check_function("loss", config.loss)
        for name, metric in config.metrics.items():
            check_function(f"metrics.{name}", metric)
        return config

    def _predictors(self, specs: Node, prefix: str = "") -> Iterator[tuple[str, Node]]:
        """Each cut with its predictor's whole node. The command line nests a cut whose name has dots."""
        for name, spec in specs.items():
            cut = f"{prefix}{name}"
            node, built_in = dict(spec) if isinstance(spec, dict) else {"kind": spec}, None
            if "kind" in node:
                kind, kinds = str(node.pop("kind")), self._repo.get_group_options("predictor")
                if kind not in kinds:
                    raise unknown(f"predictor for predictor_at.{cut}", kind, kinds)
                body, is_built_in = self._read(f"predictor/{kind}")
                node, built_in = body | node, body if is_built_in else None
            elif "_target_" not in node:
                yield from self._predictors(node, f"{cut}.")
                continue
            check_component(f"predictor_at.{cut}", node, built_in)
            yield cut, node


def _choices(defaults: list[ResultDefault]) -> dict[str, str]:
    return {str(d.package): str(d.config_path) for d in defaults}


def _clear_replaced_settings(composed: Any, incoming: set[str]) -> None:
    """A new `_target_` does not inherit the old one's arguments, nor a new way to cut the old way."""
    for group in COMPONENTS:
        if f"{group}._target_" in incoming and group in composed:
            composed[group] = {key: True for key in ["_partial_"] if composed[group].get(key)}
    if incoming & {f"injection.{rule}" for rule in CUT_RULES}:
        composed.merge_with({"injection": dict.fromkeys(CUT_RULES)})
