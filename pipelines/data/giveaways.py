"""Finding the columns of a table that leak the label."""

import numpy as np

from ropeway.pipelines.data.splits import Dataset

_FEWEST_ROWS, _MOST_ROWS = 20, 5000  # the bounds on the sample that `giveaways` examines
# A column that explains more than this fraction of the labels' variance gives them away.
_CLASSES_EXPLAINED, _AMOUNTS_EXPLAINED = 0.9, 0.95


def giveaways(data: Dataset) -> list[str]:
    """Returns the names of the columns that each nearly determine a label in the training split.

    When the rows are sorted by such a column, neighbouring rows have nearly the same label. Half
    their mean squared difference estimates the variance that the column leaves unexplained,
    whatever the form of the dependence (Rice, 1984). Numeric labels are replaced by their ranks, so
    that outliers do not dominate.
    """
    source, count = data.source.raw or data.source, len(data.train)
    schema = source.schema
    packed = [x for field, x in schema.paired(source.train.inputs) if field is schema.row]
    if not packed or count < _FEWEST_ROWS or source.train.labels is None:
        return []
    # The rows are shuffled, or a file sorted by label would make tied neighbours look alike.
    rows = data.train.rows[np.random.default_rng(0).choice(count, min(count, _MOST_ROWS), False)]
    orders = np.argsort(by_column := packed[0][rows].T, axis=1, kind="stable")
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
    if (times := source.train.times) is not None:  # the splits follow it, so it is no leak
        found &= np.isclose(by_column, times[rows], 1e-7).mean(axis=1) < 0.9
    return [schema.columns[index].name for index in np.flatnonzero(found)]
