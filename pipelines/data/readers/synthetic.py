"""Made-up images of any shape, for checks and benchmarks."""

import math
from typing import Annotated, Literal

import numpy as np
from annotated_types import Ge, MinLen

from ropeway.errors import UserError
from ropeway.pipelines.data.source import Examples, Source
from ropeway.ranges import Count, Natural

MAX_BYTES = 4 * 2**30


def generate(
    shape: Annotated[tuple[Count, ...], MinLen(1)],
    classes: Annotated[int, Ge(2)],
    train_size: Count,
    test_size: Natural,
    labels: Literal["index", "one_hot"],
    fill: float | None,
    label: Natural | None,
    split_seed: int,
) -> Source:
    """Generates examples that a model can learn: a random pattern for each class, plus noise.

    `fill` sets every input to that value, and `label` gives every example that class.
    """
    if label is not None and label >= classes:
        raise UserError(f"dataset.label={label} is not below dataset.classes={classes}. Lower it.")
    size = train_size + test_size
    values = (size + (classes if fill is None else 0)) * math.prod(shape)
    if 4 * (values + (size * classes if labels == "one_hot" else classes)) > MAX_BYTES:
        raise UserError(
            f"dataset=synthetic would take over {MAX_BYTES // 2**30} GiB. "
            "Lower dataset.train_size, dataset.test_size, dataset.classes or dataset.shape."
        )
    random = np.random.RandomState(split_seed)
    indices = np.arange(size) % classes if label is None else np.full(size, label)
    if fill is None:
        patterns = random.random_sample((classes, *shape)).astype(np.float32)
        inputs = np.empty((size, *shape), np.float32)
        for row, index in enumerate(indices):
            inputs[row] = (patterns[index] + random.random_sample(shape)) / 2
    else:
        inputs = np.broadcast_to(np.float32(fill), (size, *shape))
    targets = indices if labels == "index" else np.float32(indices[:, None] == np.arange(classes))
    targets = np.asarray(targets)
    return Source(
        train=Examples(inputs[:train_size], targets[:train_size]),
        test=Examples(inputs[train_size:], targets[train_size:]),
        class_names=tuple(map(str, range(classes))),
        origin="synthetic",
    )
