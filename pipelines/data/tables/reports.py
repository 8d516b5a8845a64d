"""Reports on a table's columns: how each is treated, and whether any leaks the label."""

from collections import defaultdict

import numpy as np

from ropeway.pipelines.data.splits import Dataset
from ropeway.pipelines.data.tables.encoding import Column

_HEADINGS = {"number": "numbers", "category": "categories", "boolean": "booleans", "date": "dates"}
_SHOWN = 30  # columns under one heading
_FEWEST_ROWS, _MOST_ROWS = 20, 5000  # the bounds on the sample that `giveaways` examines
# A column that explains more than this fraction of the labels' variance gives them away.
_CLASSES_EXPLAINED, _AMOUNTS_EXPLAINED = 0.9, 0.95


def column_rows(data: Dataset) -> list[tuple[str, str, str]]:
    """Returns the heading, the name and the treatment of each column except the labels."""
    source = data.source
    columns = source.table.columns if source.table else ()
    used = [(_HEADINGS[column.kind], column.name, _treatment(column)) for column in columns]
    return used + [("left out", name, why) for name, why in source.left_out.items()]


def plan_of_data(data: Dataset) -> dict[str, str]:
    """Returns the dataset's plan, with a line for each kind of column that a table has."""
    lists = defaultdict[str, list[str]](list)
    for heading, name, treatment in column_rows(data):
        lists[heading].append(f"{name} ({treatment})" if treatment else name)
    for names in lists.values():
        if len(names) > _SHOWN:
            names[_SHOWN:] = [f"and {len(names) - _SHOWN:,} more, listed in reports/columns.csv"]
    return data.plan() | {heading: ", ".join(names) for heading, names in lists.items()}


def _treatment(column: Column) -> str:
    phrases = []
    if column.kind == "category":
        how = "embedded" if column.is_embedded else "one-hot"
        phrases.append(f"{len(column.categories):,} {how}")
    if column.day_first is not None:
        phrases.append("day first" if column.day_first else "month first")
    if column.has_indicator:
        phrases.append(f"gaps as {column.fill:g}" if column.kind == "number" else "gaps filled")
    return "; ".join(phrases)


def giveaways(data: Dataset) -> list[str]:
    """Returns the names of the columns that each nearly determine a label in the training split.

    When the rows are sorted by such a column, neighbouring rows have nearly the same label. Half
    their mean squared difference estimates the variance that the column leaves unexplained,
    whatever the form of the dependence (Rice, 1984). Numeric labels are replaced by their ranks, so
    that outliers do not dominate.
    """
    source, count = data.source, len(data.train)
    if not (source.table and source.raw) or count < _FEWEST_ROWS or source.train.labels is None:
        return []
    # The rows are shuffled, or a file sorted by label would make tied neighbours look alike.
    rows = data.train.rows[np.random.default_rng(0).choice(count, min(count, _MOST_ROWS), False)]
    orders = np.argsort(source.raw.train.inputs[rows].T, axis=1, kind="stable")
    if source.has_one_class_each:
        classes = source.train.classes[rows]
        impurity = 1 - np.square(np.bincount(classes) / len(rows)).sum()
        found = np.mean(np.diff(classes[orders]) != 0, axis=1) < (1 - _CLASSES_EXPLAINED) * impurity
    else:
        found = np.zeros(len(orders), bool)
        for labels in source.train.labels[rows].reshape(len(rows), -1).T:
            ranks = np.searchsorted(np.sort(labels), labels)
            unexplained = np.square(np.diff(ranks[orders])).mean(axis=1) / 2
            found |= unexplained < (1 - _AMOUNTS_EXPLAINED) * ranks.var()
    if (times := source.raw.train.times) is not None:  # the splits follow it, so it is no leak
        found &= np.isclose(source.raw.train.inputs[rows].T, times[rows], 1e-7).mean(axis=1) < 0.9
    return [source.table.columns[index].name for index in np.flatnonzero(found)]
