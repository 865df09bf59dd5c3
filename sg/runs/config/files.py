"""Reading config files as people save them."""

import re
from pathlib import Path

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, ListConfig, OmegaConf

from sg.errors import UsageError

_PACKAGE = Path(__file__).resolve().parents[2]
# conf/ is inside the package in a wheel, and beside it in a checkout.
BUILT_IN = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

_HEADER = re.compile(r"^#\s*@package\s+(\S+)", re.MULTILINE)
_OCTAL_OR_BASE_60 = re.compile(r"[-+]?(0+[1-7][0-7_]+|[1-9][\d_]*(:[0-5]?\d)+(\.\d*)?)")


def is_experiment(config_path: str) -> bool:
    return config_path.startswith("experiment/")


class ConfigFolder(FileConfigSource):
    """Hydra's own reader loses the header after a BOM or a comment, and with it the whole experiment."""

    def file(self, config_path: str) -> Path:
        return Path(self.path, self._normalize_file_name(config_path)).resolve()

    def load_config(self, config_path: str) -> ConfigResult:
        file = self.file(config_path)
        text, content = read_yaml(file)
        if is_experiment(config_path) and not content:
            raise UsageError(f"{file} sets nothing.")
        header = _HEADER.search(text)
        package = "_global_" if is_experiment(config_path) else header[1] if header else None
        return ConfigResult(
            provider=self.provider, path=self.full_path(), config=content, header={"package": package}
        )


def read_yaml(file: Path) -> tuple[str, DictConfig | ListConfig]:
    """The text of a file of 'key: value' lines, and what it says."""
    try:
        text = file.read_text(encoding="utf-8-sig")
        _check_yaml(file, text)
        return text, OmegaConf.create(text)
    except UnicodeDecodeError as error:
        raise UsageError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error
    except yaml.YAMLError as error:
        raise UsageError(f"{file} is not valid YAML: {error}") from error


def _check_yaml(file: Path, text: str) -> None:
    if not isinstance(yaml.compose(text), yaml.MappingNode | None):
        raise UsageError(f"{file} must hold 'key: value' lines, with a space after each colon.")
    for token in yaml.scan(text):
        if isinstance(token, yaml.ScalarToken) and token.plain and _OCTAL_OR_BASE_60.fullmatch(token.value):
            assert token.start_mark is not None
            raise UsageError(
                f"{file}, line {token.start_mark.line + 1}: YAML reads {token.value} as "
                f"{yaml.safe_load(token.value)}. Write the plain number, or put text in quotes."
            )
