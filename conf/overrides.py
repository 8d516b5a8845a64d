"""Command-line overrides: quoting what Hydra's grammar would misread, and expanding sweeps."""

import functools
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from hydra.core.override_parser.types import (
    ChoiceSweep,
    IntervalSweep,
    Override,
    Quote,
    QuotedString,
    RangeSweep,
)
from hydra.errors import HydraException

from ropeway.conf.credentials import without_credentials
from ropeway.conf.hydra_internals import hydras_sort, parse_override
from ropeway.errors import UserError

MAX_TRIALS = 10_000

# Hydra rejects a bare ~/data or données, and reads the run id 12e45 as a number.
_FREE_TEXT = re.compile(
    r"\+*(from_run|input|model\.pretrained|tracking\.(experiment|run_name)|.*\.(path|uri|address|coordinator|dir|python|output|decimal))"
    r"|\+*(dataset\.tokenizer|(tracking\.tags|teachers)\.[^.]+)"
)
# Keys that take prose. There, ${...} is literal, and so are quotes unless they enclose the value.
_PROSE = re.compile(r"\+*((pipeline|task)\.prompt|pipeline\.system|tracking\.note)")
_QUOTED = r""""(\\.|[^"\\])*"|'(\\.|[^'\\])*'"""


def quoted(text: str) -> str:
    """Returns the text in quotes, so that Hydra reads it as one string."""
    return QuotedString(text, Quote.single).with_quotes()


def escaped(text: str) -> str:
    """Returns the text in a form in which no `${...}` is read as an interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def as_line(key: str, value: object) -> str:
    """Returns the override `KEY=VALUE` for a Python value, in Hydra's grammar."""

    def text(x: object) -> str:
        if isinstance(x, dict):
            return "{" + ",".join(f"{name}:{text(item)}" for name, item in x.items()) + "}"
        if isinstance(x, list | tuple):
            return f"[{','.join(map(text, x))}]"
        return quoted(x) if isinstance(x, str) else "null" if x is None else str(x)

    return f"{key}={text(value)}"


def with_text_quoted(line: str, *, sweeping: bool) -> str:
    """Quotes an override's value if its key takes free text, such as a path or a run's id.

    When `sweeping`, commas still separate the values.
    """
    key, _, value = line.partition("=")
    if value in ("", "null"):
        return line
    if _PROSE.fullmatch(key):
        if re.fullmatch(f"(?s)({_QUOTED})(,({_QUOTED}))*", value):
            return line
        value = escaped(value)
    elif not _FREE_TEXT.fullmatch(key) or value[0] in "'\"" or "${" in value:
        return line
    values = value.split(",") if sweeping and key_of(line) != "tracking.note" else [value]
    return f"{key}={','.join(map(quoted, values))}"


def as_typed(line: str) -> str:
    """Returns an override without its quotes, if `with_text_quoted` would add them again."""
    key, _, value = line.partition("=")
    bare = f"{key}={value[1:-1]}"
    is_same = all(with_text_quoted(bare, sweeping=x) == line for x in (False, True))
    return bare if value.startswith("'") and is_same else line


@functools.lru_cache(maxsize=1024)
def parse(line: str) -> Override:
    """Parses one override with Hydra's grammar, or raises `UserError`."""
    try:
        return parse_override(line, _sort)
    except HydraException as error:
        raise UserError(
            f"Cannot read {without_credentials(line)}. Write KEY=VALUE, and put a value with "
            "special characters in two pairs of quotes: KEY=\"'VALUE'\"."
        ) from error


def _sort(*values: Any, sweep: Any = None, reverse: bool = False, **named: Any) -> object:
    """Replaces Hydra's `sort`, which reverses a range wrongly unless the step divides the span."""
    given = sweep or (values[0] if len(values) == 1 else None)
    if not isinstance(given, RangeSweep):
        return hydras_sort(*values, sweep=sweep, reverse=reverse, **named)
    if isinstance(numbers := given.range(), range):
        numbers = numbers[::-1] if (numbers.step > 0) == reverse else numbers
        return replace(given, start=numbers.start, stop=numbers.stop, step=numbers.step)
    first = itertools.islice(numbers, MAX_TRIALS + 1)
    return ChoiceSweep(tags=given.tags, list=sorted(first, reverse=reverse))


def key_of(line: str) -> str:
    """Returns an override's key, without a leading `+` or `~`."""
    return line.partition("=")[0].lstrip("+~")


def is_sweep(line: str) -> bool:
    """Returns whether an override sweeps over values, as `seed=0,1` does."""
    return parse(line).is_sweep_override()


def grid(lines: Sequence[str]) -> list[list[str]]:
    """Returns the overrides of each trial, for every combination of the swept values."""
    axes = [swept_values(line) for line in lines]
    if math.prod(map(len, axes)) > MAX_TRIALS:
        raise UserError(f"This sweep has more than {MAX_TRIALS:,} trials. Sweep fewer values.")
    return [list(trial) for trial in itertools.product(*axes)]


def swept_values(line: str) -> list[str]:
    """Expands an override into one for each of its values. A continuous sweep is refused."""
    override = parse(line)
    if not override.is_sweep_override():
        return [line]
    if not override.is_discrete_sweep():
        raise UserError(
            f"{line} is continuous, and a grid needs values. Add sweep=tpe, or list them."
        )
    values = itertools.islice(override.sweep_string_iterator(), MAX_TRIALS + 1)
    lines = [f"{override.get_key_element()}={value}" for value in values]
    if not lines:
        raise UserError(f"{line} has no values. Give it at least one.")
    return lines


def first_point(lines: Sequence[str]) -> list[str]:
    """Returns the overrides with each sweep replaced by its first value."""

    def first(line: str) -> str:
        override = parse(line)
        if isinstance(interval := override.value(), IntervalSweep):
            return f"{override.get_key_element()}={interval.start}"
        return swept_values(line)[0]

    return list(map(first, lines))


@dataclass(frozen=True)
class Choices:
    """A dimension of a search that has a list of values."""

    key: str
    values: tuple[str, ...]  # as they are written in an override


@dataclass(frozen=True)
class Span:
    """A dimension of a search that has a range of numbers, with both ends included."""

    key: str
    low: float
    high: float
    whole: bool
    log: bool
    step: int = 1  # between whole numbers


Dimension = Choices | Span


def dimensions(lines: Sequence[str]) -> list[Dimension]:
    """Returns a dimension of a search for each override that sweeps."""
    return [_dimension(line) for line in lines if is_sweep(line)]


def _dimension(line: str) -> Dimension:
    override = parse(line)
    key, sweep = override.get_key_element(), override.value()
    if isinstance(sweep, IntervalSweep):
        start, end = sweep.start or 0, sweep.end or 0
        span = Span(key, start, end, whole=isinstance(sweep.start, int), log="log" in sweep.tags)
    elif isinstance(sweep, RangeSweep) and isinstance(numbers := sweep.range(), range) and numbers:
        (low, high), log = sorted((numbers[0], numbers[-1])), "log" in sweep.tags
        span = Span(key, low, high, whole=True, log=log, step=1 if log else abs(numbers.step))
    else:
        return Choices(key, tuple(dict.fromkeys(x.partition("=")[2] for x in swept_values(line))))
    if span.low > span.high or (span.log and span.low <= 0):
        raise UserError(f"{line} needs a lower end below the upper one, and above 0 for log.")
    return span
