"""How `debug=quick` and `debug=overfit` cut an experiment down."""

from dataclasses import replace

import numpy as np

from ropeway.conf.schema import DebugConfig
from ropeway.pipelines.data.splits import Dataset, Split

QUICK_STEPS, QUICK_BATCHES = 3, 2


def cut_down(data: Dataset, debug: DebugConfig, batch_size: int) -> Dataset:
    """Returns the data with its validation and test splits reduced as `debug` asks.

    The training split stays whole, so the preprocessing and the task are those of a real run. With
    `debug=overfit`, the validation split is one batch of the training split, and the model trains
    on that same batch.
    """
    if debug.overfit:
        return replace(data, val=_sample(data.train, batch_size), test=data.test.select(slice(0)))
    if debug.quick:
        val, test = (_sample(split, QUICK_BATCHES * batch_size) for split in (data.val, data.test))
        return replace(data, val=val, test=test)
    return data


def describe(debug: DebugConfig) -> str:
    """Returns a line that tells the user what the active debug modes do, or "" if none is on."""
    effects = {
        "quick": f"at most {QUICK_STEPS} steps, and {QUICK_BATCHES} batches of each other split",
        "overfit": "one batch trains and validates, without augmentation",
        "nans": "every step is checked, which is slow",
    }
    return "; ".join(effects[mode] for mode, is_on in debug if is_on)


def _sample(split: Split, count: int) -> Split:
    """Returns evenly spaced examples, because the split may be sorted by class."""
    count = min(count, len(split))
    return split.select(np.arange(count) * len(split) // max(count, 1))
