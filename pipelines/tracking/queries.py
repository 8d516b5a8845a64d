"""Selecting and ordering runs by their settings, metrics and tags.

Ropeway does this itself because MLflow compares settings only as text.
"""

import math
import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import yaml

from ropeway.conf.composer import Composer
from ropeway.conf.overrides import is_sweep, key_of, parse
from ropeway.errors import UserError, suggest
from ropeway.pipelines.tracking.goal import usual_direction
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import StoredRun

_ORDERINGS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_CONDITION = re.compile(
    r"""\s*(?P<name>[^<>=!]+?)\s*(?P<operator>[<>!=]=|[<>=])\s*"""
    r"""(?P<value>'[^']*'|"[^"]*"|[^'"<>=]+?)\s*(?:\s(?i:and)\s|$)"""
)
_LOCATING = ("tracking", "tracking.uri", "tracking.experiment", "tracking.dir", "tracking.wait")
_PREFIXES = r"^(metrics\.(?=.*/)|params\.|attributes\.)"  # as MLflow's own filters have them


@dataclass(frozen=True)
class Condition:
    """A comparison of a run's setting, metric, tag, `status` or `name` with a value."""

    name: str
    operator: str
    wanted: str

    def holds_for(self, run: StoredRun) -> bool:
        """Returns whether a run meets the condition. A run without the value meets only `!=`."""
        found = value(run, self.name)
        if self.operator in _ORDERINGS:
            number = _number(found)
            return number is not None and _ORDERINGS[self.operator](number, float(self.wanted))
        is_equal = found is not None and _is_alike(str(found), self.wanted)
        return is_equal if self.operator == "=" else not is_equal


def conditions(text: str) -> Iterator[Condition]:
    """Yields the conditions of a filter, such as `model = mlp and test/accuracy > 0.9`."""
    start = 0
    while start < len(text) or not start:
        found = _CONDITION.match(text, start)
        if not found or re.match(r"(?i)[^'\"]*\sor\s", found["value"]):
            raise UserError(
                f"Cannot read the filter {text}. Write NAME=VALUE, or use !=, <, <=, > or >=, "
                "and join several with `and`."
            )
        sign, wanted = found["operator"].replace("==", "="), found["value"].strip("'\"")
        if sign in _ORDERINGS and _number(wanted) is None:
            raise UserError(f"The filter {text} needs a number after {sign}. Give one.")
        yield Condition(found["name"], sign, wanted)
        start = found.end()


def value(run: StoredRun, name: str) -> str | float | None:
    """Returns a run's metric, setting, `tags.NAME` or attribute, or None if the run lacks it."""
    return _values(run).get(_plain(name))


def selected(
    runs: Sequence[StoredRun], filters: Sequence[Condition], sort: str | None = None
) -> list[StoredRun]:
    """Returns the runs that meet every condition, sorted by the value named `sort`, if given.

    Sorting leaves out runs without that value. Metrics sort best first, and all else lowest first.
    """
    known = {name for run in runs for name in _values(run)}
    for name in filter(None, [*(x.name for x in filters), sort]):
        if runs and _plain(name) not in known:
            guess = suggest(_plain(name), known)
            fix = guess if guess.startswith("Did") else "`show RUN` prints a run's."
            raise UserError(f"No run has a setting, metric or tag {name}. {fix}")
    kept = [run for run in runs if all(condition.holds_for(run) for condition in filters)]
    if sort is None:
        return kept
    kept = [run for run in kept if str(value(run, sort)) not in ("None", "nan")]
    metric = _plain(sort).rpartition("/")[2]
    directions = [run.goal.directions.get(metric) or usual_direction(metric) for run in kept]
    sign = -1 if "/" in sort and "max" in directions else 1

    def sort_key(run: StoredRun) -> tuple[float, str]:
        number = _number(found := value(run, sort))
        return (math.inf, str(found)) if number is None else (sign * number, "")

    return sorted(kept, key=sort_key)


def _values(run: StoredRun) -> dict[str, str | float]:
    attributes = {"run_id": run.id, "name": run.name, "run_name": run.name, "status": run.status}
    tags = {f"tags.{name}": x for name, x in run.tags.items()}
    return {**run.tags, **tags, **run.params, **run.metrics, **attributes, "started": run.started}


def _plain(name: str) -> str:
    return re.sub(_PREFIXES, "", name.replace("`", "").replace('"', ""))


def _number(text: str | float | None) -> float | None:
    try:
        return None if text is None else float(text)
    except ValueError:
        return None


def _is_alike(found: str, wanted: str) -> bool:
    """Compares as text, in any letter case and with `*` as a wildcard, then as numbers or YAML."""
    pattern = re.sub(r"([\[?])", r"[\1]", wanted.lower())
    if fnmatchcase(found.lower(), pattern):
        return True
    if (number := _number(found)) is not None:
        return number == _number(wanted)
    try:
        return yaml.safe_load("null" if found == "None" else found) == yaml.safe_load(wanted)
    except (yaml.YAMLError, ValueError):
        return False


def store_and_conditions(
    composer: Composer, overrides: Sequence[str], filters: Sequence[str]
) -> tuple[Store, list[Condition]]:
    """Returns the store, and the conditions that select runs in it.

    Overrides such as `tracking.uri` locate the store. Every other override is a condition, like the
    filters.
    """
    locating = [x for x in overrides if key_of(x) in _LOCATING or key_of(x).startswith("hydra")]
    found = [condition for text in filters for condition in conditions(text)]
    for line in (x for x in overrides if x not in locating):
        if is_sweep(line):
            raise UserError(f"{line} has several values. Give one, or a range with --filter.")
        wanted = parse(line).value() if line.endswith("'") else line.partition("=")[2]
        found.append(Condition(key_of(line), "=", str(wanted)))
    recipe = [line for line in overrides if key_of(line) == "experiment"]  # it may name the store
    return Store(composer.tracking([*recipe, *locating])), found
