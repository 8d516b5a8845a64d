"""scikit-learn's handwritten digits, which need no download."""

import importlib.metadata

import numpy as np

from ropeway.pipelines.data.source import Examples, Source


def load() -> Source:
    """Reads the 8×8 images of handwritten digits that come with scikit-learn."""
    # The file behind `load_digits`. Importing scikit-learn would take longer than the training.
    file = importlib.metadata.distribution("scikit-learn").locate_file(
        "sklearn/datasets/data/digits.csv.gz"
    )
    table = np.loadtxt(str(file), np.uint8, delimiter=",")
    return Source(
        Examples(table[:, :-1].reshape(-1, 8, 8, 1), table[:, -1].astype(np.int64)),
        class_names=tuple(map(str, range(10))),
        max_value=16,
        origin="sklearn.datasets.load_digits",
    )
