"""Hydra's override grammar, with one spelling for each value: `1e-3` and `0.001` are the same trial."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from itertools import islice
from random import Random

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override, Quote, QuotedString
from hydra.errors import HydraException

from sg.errors import UsageError

MAX_TRIALS = 10_000
_BARE_WORD = re.compile(r"(?!(true|false|null|inf|nan)$)[a-z_/][\w./-]*", re.ASCII | re.IGNORECASE)


@dataclass(frozen=True)
class Setting:
    """One override: a key with one value, several, or an interval to draw from."""

    key: str
    prefix: str
    values: tuple[str, ...]
    interval: tuple[float, float] | None = None
    log_scale: bool = False

    @property
    def varies(self) -> bool:
        return len(self.values) != 1

    def override(self, value: str) -> str:
        return f"~{self.key}" if self.prefix == "~" else f"{self.prefix}{self.key}={value}"

    def draw(self, generator: Random) -> str:
        if self.interval is None:
            return generator.choice(self.values)
        low, high = self.interval
        whole = isinstance(low, int) and isinstance(high, int)
        end = high + 1 if whole else high
        if self.log_scale:
            value = math.exp(generator.uniform(math.log(low), math.log(end)))
        else:
            value = generator.uniform(low, end)
        return spell(min(max(math.floor(value) if whole else float(f"{value:.4g}"), low), high))


@cache
def parse(line: str) -> Setting:
    try:
        override = OverridesParser.create().parse_overrides([line])[0]
    except HydraException as error:
        raise UsageError(
            f"Cannot read the override '{line}'. Write key=value or key=a,b, and put a value with "
            "accents or punctuation in quotes that reach the program: \"key='a value'\"."
        ) from error
    key = override.get_key_element().lstrip("+~")
    prefix = override.get_key_element().removesuffix(key)
    value = override.value()
    if isinstance(value, IntervalSweep):
        low, high, log_scale = value.start, value.end, "log" in value.tags
        assert low is not None and high is not None
        if low >= high or (log_scale and low <= 0):
            raise UsageError(f"In '{line}', the interval must rise, and start above 0 with tag(log).")
        return Setting(key, prefix, (), (low, high), log_scale)
    return Setting(key, prefix, _values(override))


def _values(override: Override) -> tuple[str, ...]:
    if not override.is_sweep_override():
        return (spell(override.value()),)
    if not override.is_discrete_sweep():
        raise UsageError(f"In '{override.input_line}', name the options one by one.")
    values = list(islice(override.sweep_iterator(), MAX_TRIALS + 1))
    if not 0 < len(values) <= MAX_TRIALS:
        raise UsageError(f"{override.key_or_group} needs from 1 to {MAX_TRIALS:,} values.")
    counts = Counter(value for value in values if type(value) is int)
    if repeated := [value for value, count in counts.items() if count > 1]:  # as 0,5,0,9 would
        raise UsageError(
            f"In '{override.input_line}', {repeated[0]} comes twice. "
            "List each value once, and write fractions with a decimal point."
        )
    return tuple(dict.fromkeys(map(spell, values)))


def spell(value: object) -> str:
    """A value as an override writes it."""
    if isinstance(value, QuotedString):
        value = value.text
    if isinstance(value, str):
        return value if _BARE_WORD.fullmatch(value) else QuotedString(value, Quote.single).with_quotes()
    if isinstance(value, list):
        return f"[{','.join(map(spell, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{spell(item)}" for key, item in value.items()) + "}"
    if isinstance(value, float):
        return repr(float(f"{value:.15g}"))
    return "null" if value is None else str(value).lower()


@cache
def plain(spelling: str) -> str:
    """A value as a table shows it: text loses its quotes."""
    if not spelling.startswith("'"):
        return spelling
    return str(OverridesParser.create().parse_overrides([f"key={spelling}"])[0].value())
