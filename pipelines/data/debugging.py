"""How `debug=quick` and `debug=overfit` cut an experiment down."""

from dataclasses import replace

import numpy as np

from ropeway.conf.schema import Experiment
from ropeway.pipelines.data.splits import Dataset, Split

QUICK_STEPS, QUICK_BATCHES = 3, 2


def cut_down(data: Dataset, experiment: Experiment) -> Dataset:
    """Returns the data with the validation and test splits that `debug` leaves.

    The training split stays whole, so the preprocessing and the task are those of a real run.
    To overfit, the validation split is one batch of it, on which the model then trains too.
    """
    debug, size = experiment.debug, experiment.train.batch_size
    if debug.overfit:
        return replace(data, val=_spread(data.train, size), test=data.test.select(slice(0)))
    if debug.quick:
        val, test = (_spread(split, QUICK_BATCHES * size) for split in (data.val, data.test))
        return replace(data, val=val, test=test)
    return data


def describe(experiment: Experiment) -> str:
    """Returns what the user is told of `debug` before the run, if any of it is on."""
    effects = {
        "quick": f"at most {QUICK_STEPS} steps, and {QUICK_BATCHES} batches of each other split",
        "overfit": "one batch trains and validates, without augmentation",
        "nans": "every step is checked, which is slow",
    }
    return "; ".join(effects[mode] for mode, is_on in experiment.debug if is_on)


def _spread(split: Split, count: int) -> Split:
    """Some examples from all over a split, which may be sorted by class."""
    count = min(count, len(split))
    return split.select(np.arange(count) * len(split) // max(count, 1))
