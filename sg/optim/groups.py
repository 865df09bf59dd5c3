"""Parameter groups that name their members."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from sg.errors import UsageError, unknown

Group = Mapping[str, Any]
VECTORS = "vectors"


def patterns(group: Group) -> list[str]:
    given = group.get("params") if isinstance(group, Mapping) else None
    listed = [given] if isinstance(given, str) else given
    if (
        not isinstance(listed, list | tuple)
        or not listed
        or not all(isinstance(each, str) for each in listed)
    ):
        raise UsageError(
            "Each of `groups` needs names or patterns under `params`, as in "
            "{'params': ['*.bias'], 'weight_decay': 0.0}."
        )
    return list(listed)


def settings_by_parameter(model: nn.Module, groups: Sequence[Group]) -> dict[Tensor, dict[str, Any]]:
    """A parameter in several groups has the settings of all."""
    named = dict(model.named_parameters(remove_duplicate=False))
    found: dict[Tensor, dict[str, Any]] = {}
    for group in groups:
        for pattern in patterns(group):
            names = [name for name, each in named.items() if _matches(pattern, name, each)]
            if not names:
                raise unknown("parameter in groups", pattern, list(named))
            for name in names:
                settings = found.setdefault(named[name], {})
                for key in sorted(group.keys() - {"params"}):
                    if settings.setdefault(key, group[key]) != group[key]:
                        raise UsageError(f"Two groups give {name} a different {key}. Narrow their patterns.")
    return found


def grouped(parameters: Sequence[Tensor], settings: Mapping[Tensor, Group]) -> list[Any]:
    """PyTorch's groups, or just the parameters if none has settings of its own."""
    if not any(each in settings for each in parameters):
        return list(parameters)
    groups: list[tuple[Group, list[Tensor]]] = []
    for parameter in parameters:
        own = settings.get(parameter, {})
        if all(own != other for other, _ in groups):
            groups.append((own, []))
        next(members for other, members in groups if other == own).append(parameter)
    return [{**own, "params": members} for own, members in groups]


def require_known_settings(groups: Sequence[Group], optimizers: Iterable[Optimizer | None]) -> None:
    """PyTorch ignores a misspelt one."""
    known = {key for each in optimizers if each is not None for key in each.defaults}
    for key in (key for group in groups for key in group if key not in {"params", *known}):
        raise unknown("setting in groups", key, sorted(known))


def _matches(pattern: str, name: str, parameter: Tensor) -> bool:
    if pattern == VECTORS:
        return parameter.ndim < 2
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
