"""Commas that may be part of a number. Both YAML and Hydra would read `0,001` as the two values 0 and 1."""

import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from sg.errors import UsageError

_SPLIT_NUMBER = r"(?<![\w.])\d+,(\d+(?:[eE][-+]?\d+)?)(?![\w.])"
_QUOTED_OR_COMMENT = re.compile(r"""'[^']*'|"[^"]*"|\s#.*""")


def require_clear_commas(text: str, where: str) -> None:
    """`0,1,2` and `0, 1, 2` are lists. `0,001` and `0,5, 0,9` are not clearly so."""
    for values in re.split(r"[][(){}]", _QUOTED_OR_COMMENT.sub("", text)):
        has_other_separator = re.search(r",\s+\S|;|\d\s+\d", values)
        # As a lookahead, so that the pairs of `5,1,000` overlap.
        for match in re.finditer(f"(?=({_SPLIT_NUMBER}))", values):
            if has_other_separator or re.match(r"0\d", match[2]):
                raise _unclear_comma(match[1], where)


def require_clear_commas_in_file(file: Path, text: str) -> None:
    for node in _innermost_lists(yaml.compose(text)):
        source = text[node.start_mark.index : node.end_mark.index]
        require_clear_commas(source, f"{file}, line {node.start_mark.line + 1}")


def require_whole_value(value: object, where: str) -> None:
    """YAML keeps `0,5` as text where it stands outside brackets."""
    if isinstance(value, str) and re.fullmatch(f"[-+]?{_SPLIT_NUMBER}", value):
        raise _unclear_comma(value, where)


def _unclear_comma(number: str, where: str) -> UsageError:
    return UsageError(
        f"In {where}, '{number}' could be one number or two. Write numbers as 0.001 or 1000, "
        "and separate all the values of a list in the same way, as in [0, 5, 10]."
    )


def _innermost_lists(node: yaml.Node | None) -> Iterator[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        for _, value in node.value:
            yield from _innermost_lists(value)
    elif isinstance(node, yaml.SequenceNode):
        if node.flow_style and all(isinstance(item, yaml.ScalarNode) for item in node.value):
            yield node
        for item in node.value:
            yield from _innermost_lists(item)
