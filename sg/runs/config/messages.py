"""Hydra's and OmegaConf's refusals, in words that say what to do."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hydra._internal.config_repository import IConfigRepository
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from sg.errors import UsageError, unknown


@contextmanager
def as_usage_errors(repo: IConfigRepository) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except MissingConfigException as error:
        raise _missing(repo, str(error.missing_cfg_file)) from error
    except OverrideParseException as error:
        raise UsageError(
            f"Cannot read the override '{error.override}'. Write key=value, and put a value with "
            "spaces, accents or punctuation in quotes that reach the program: \"key='a value'\"."
        ) from error
    except MissingMandatoryValue as error:
        raise UsageError(f"{error.full_key} needs a value.") from error
    except OmegaConfBaseException as error:
        raise UsageError(f"{error.full_key or 'Config'}: {str(error).splitlines()[0]}") from error
    except HydraException as error:
        raise UsageError(f"{error} {error.__cause__ or ''}".strip()) from error
    except (ValueError, TypeError) as error:  # how Hydra refuses a malformed defaults list
        raise UsageError(str(error)) from error


def _missing(repo: IConfigRepository, path: str) -> UsageError:
    group, _, name = path.rpartition("/")
    for source in repo.get_sources():
        if (file := Path(source.path, f"{path}.yml")).is_file():
            return UsageError(f"Rename {file}: config files end in .yaml.")
    if options := repo.get_group_options(group):
        return unknown(group, name, options)
    return UsageError(f"There is no {path}.yaml. An experiment chooses with '- override /GROUP: {name}'.")
