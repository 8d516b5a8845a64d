"""Hydra's sweep syntax, read as the dimensions of a search."""

from collections.abc import Sequence
from dataclasses import dataclass

from hydra.core.override_parser.types import IntervalSweep, RangeSweep

from ropeway.conf.overrides import parse, swept_values
from ropeway.errors import UserError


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
    step: float | None = None


def dimensions(lines: Sequence[str]) -> list[Choices | Span]:
    """Returns a dimension for each override that sweeps."""
    return [_dimension(line) for line in lines if parse(line).is_sweep_override()]


def _dimension(line: str) -> Choices | Span:
    override = parse(line)
    key, sweep = override.get_key_element(), override.value()
    if isinstance(sweep, IntervalSweep):
        start, end = sweep.start or 0, sweep.end or 0
        span = Span(key, start, end, isinstance(sweep.start, int), "log" in sweep.tags)
    elif (
        isinstance(sweep, RangeSweep) and (numbers := sweep.range()) and isinstance(numbers, range)
    ):
        low, high, log = *sorted((numbers[0], numbers[-1])), "log" in sweep.tags
        span = Span(key, low, high, True, log, None if log else abs(numbers.step))
    else:
        return Choices(key, tuple(dict.fromkeys(x.partition("=")[2] for x in swept_values(line))))
    if span.low > span.high or (span.log and span.low <= 0):
        raise UserError(f"{line} needs a lower end below the upper one, and above 0 for log.")
    return span
