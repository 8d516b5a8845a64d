"""scikit-learn's diabetes data: ten measurements of 442 patients, and the disease a year later."""

import importlib.metadata

import numpy as np

from ropeway.pipelines.data.fields.schema import Schema
from ropeway.pipelines.data.source import Examples, Source

_COLUMNS = ("age", "sex", "bmi", "bp", "s1", "s2", "s3", "s4", "s5", "s6")


def load() -> Source:
    """Reads the diabetes data in its own units, as `load_diabetes(scaled=False)` gives it."""
    # Read from its files, since importing scikit-learn would take longer than the training.
    folder = importlib.metadata.distribution("scikit-learn").locate_file("sklearn/datasets/data")
    inputs = np.loadtxt(f"{folder}/diabetes_data_raw.csv.gz", np.float32)
    return Source(
        Examples(inputs, np.loadtxt(f"{folder}/diabetes_target.csv.gz")),
        origin="sklearn.datasets.load_diabetes",
        schema=Schema(headings=_COLUMNS),
        task="regression",
        label_names=("progression",),
    )
