"""Permutation importance: how much worse the validation score gets if a column is shuffled."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ropeway.pipelines.assembly.experiment import Assembly
from ropeway.pipelines.data.source import Examples
from ropeway.pipelines.data.splits import Split
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.reports.formats import as_csv
from ropeway.pipelines.tracking.run import Run

FILE = "reports/importance.csv"
_FEWEST_ROWS, _MOST_ROWS, _MOST_VALUES = 200, 2000, 2**21
_MOST_SHUFFLES, _MOST_REPEATS = 200, 5  # in all, and of one column
_DRAWN, _SAID = 25, 5
Group = tuple[int, ...]  # of columns


def report(run: Run, assembly: Assembly, score: Callable[[Split], dict[str, float]]) -> None:
    """Logs the importance of each of a table's columns, as a table and a picture."""
    experiment, schema, goal = assembly.experiment, assembly.data.source.schema, assembly.goal
    is_wanted = experiment.train.importance and not (
        experiment.debug.quick or experiment.debug.overfit
    )
    if not (is_wanted and schema.is_a_table and len(assembly.data.val) > 1):
        return
    if len(names := schema.as_columns[0].names) < 2:
        return
    is_plain = len(schema.columns) == len(names) or not schema.layout
    rows = np.clip(
        _MOST_VALUES // len(names), _FEWEST_ROWS, _MOST_ROWS if is_plain else _FEWEST_ROWS
    )
    shuffled = _shuffler(assembly, sample := assembly.data.val.at_most(int(rows)))
    repeats = np.clip(_MOST_SHUFFLES // 2 // len(names), 1, _MOST_REPEATS if is_plain else 1)
    before = score(shuffled((), 0))[goal.monitor]

    def losses(group: Group) -> list[float]:
        return [
            goal.sign * (before - score(shuffled(group, x))[goal.monitor]) for x in range(repeats)
        ]

    found = _searched(len(names), losses)
    ranked = sorted((x for x in found if len(x) == 1), key=lambda x: -np.mean(found[x]))
    table = [(names[x[0]], float(np.mean(found[x])), _spread(found[x])) for x in ranked]
    rest = [(names[index], None, None) for group in found if group[1:] for index in group]
    run.text(FILE, as_csv(("column", "importance", "std"), [*table, *rest]))
    _draw(run, table[:_DRAWN], goal.monitor, len(sample))
    if leading := [name for name, importance, _ in table[:_SAID] if importance > 0]:
        terminal.say(f"The columns that matter most, as in {FILE}: {', '.join(leading)}.")


def _shuffler(assembly: Assembly, split: Split) -> Callable[[Group, int], Split]:
    """Returns a function from some columns and a seed to the split with those columns shuffled."""
    source, raw = assembly.data.source, split.examples.raw
    assert source.raw and raw
    reader = source.raw.schema
    values = {field.name: x[split.rows] for field, x in reader.paired(raw.inputs)}
    # Each column's field, and its place there. An image takes all of its field's values.
    places: list[tuple[str, int | slice]] = [
        (name, place)
        for name, x in values.items()
        for place in (range(x.shape[1]) if x.ndim == 2 else [slice(None)])
    ]
    labels = None if raw.labels is None else split.labels
    weights = None if raw.weights is None else split.weights

    def shuffled(group: Group, seed: int) -> Split:
        order = np.random.RandomState(seed).permutation(len(split))
        changed = {name: x.copy() for name, x in values.items()}
        for name, place in map(places.__getitem__, group):
            changed[name][:, place] = values[name][order, place]
        inputs = source.schema.encode(changed, reader)
        examples = Examples(inputs, labels, weights=weights, lengths=source.schema.lengths(inputs))
        return replace(split, examples=examples, rows=np.arange(len(split)))

    return shuffled


def _searched(count: int, losses: Callable[[Group], list[float]]) -> dict[Group, list[float]]:
    """Measures each column or, if they are too many, groups, of which the worst are halved."""
    parts = count if count <= _MOST_SHUFFLES else _MOST_SHUFFLES // 4
    found = {(x := tuple(part.tolist())): losses(x) for part in np.array_split(range(count), parts)}
    for _ in range((_MOST_SHUFFLES - parts) // 2):
        if groups := [group for group in found if group[1:]]:
            del found[worst := max(groups, key=lambda x: np.mean(found[x]))]
            found |= {x: losses(x) for x in (worst[: len(worst) // 2], worst[len(worst) // 2 :])}
    return found


def _spread(losses: list[float]) -> float | None:
    return float(np.std(losses)) if losses[1:] else None


def _draw(
    run: Run, table: Sequence[tuple[str, float, float | None]], metric: str, rows: int
) -> None:
    with run.figure("reports/importance.png", 7, 1.2 + 0.25 * len(table)) as drawing:
        axes, places = drawing.subplots(), range(len(table))
        axes.barh(places, [x[1] for x in table], xerr=[x[2] or 0 for x in table])
        axes.set_yticks(places, [x[0][:30] for x in table])
        axes.set(ylim=(len(table) - 0.4, -0.6), title=f"Importance on {rows:,} validation rows")
        axes.set(xlabel=f"how much worse {metric} gets if the column is shuffled")
