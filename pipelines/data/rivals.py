"""scikit-learn's linear model and boosted trees, fitted to a table in a process of their own.

That process imports only this module, and so neither JAX nor the user's code.
"""

import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ropeway import disk_cache

GIVEN_FILE, OUTPUTS_FILE = "given.npz", "outputs.npz"
_MOST_CATEGORIES = 255  # that the trees can tell apart. Codes are in the order of frequency.
_MOST_SEARCHED = 20_000  # features times outputs, beyond which the trees would take many minutes
_LEAST_PROBABILITY = 1e-12


def entry(key: str) -> disk_cache.Entry:
    """Returns the place in the cache for the outputs of one data, split and task."""
    return disk_cache.Entry("rivals", key)


def answer(folder: str, key: str, task: str, outputs: str) -> None:
    """Writes the rivals' outputs beside the given arrays. Of a sweep's workers, one fits them."""

    def write(into: Path) -> None:
        with np.load(Path(folder, GIVEN_FILE)) as given:
            np.savez(into / OUTPUTS_FILE, **fitted(task, int(outputs), **given))

    entry(key).fetch(write, lambda kept: shutil.copy(kept / OUTPUTS_FILE, folder))


def fitted(
    task: str,
    outputs: int,
    *,
    features: np.ndarray,
    codes: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
) -> dict[str, Any]:
    """Fits each rival to the rows that have labels, and returns its outputs for those after them.

    The outputs [rows, outputs] are amounts or logits.
    """
    from sklearn import ensemble, linear_model

    is_for_amounts, known = task == "regression", len(labels)

    def linear(_labels: np.ndarray) -> Any:
        return (
            linear_model.Ridge()
            if is_for_amounts
            else linear_model.LogisticRegression(max_iter=300)
        )

    def trees(labels: np.ndarray) -> Any:
        are_codes = np.arange(features.shape[1] + codes.shape[1]) >= features.shape[1]
        options = {"categorical_features": are_codes, "random_state": 0}
        if is_for_amounts:
            return ensemble.HistGradientBoostingRegressor(**options)
        can_hold_out = bool(np.unique(labels, return_counts=True)[1].min() > 1)
        return ensemble.HistGradientBoostingClassifier(
            early_stopping=can_hold_out and "auto", **options
        )

    def predicted(make: Callable[[np.ndarray], Any], inputs: Any, y: np.ndarray) -> np.ndarray:
        if is_for_amounts:
            return make(y).fit(inputs[:known], y, weights).predict(inputs[known:])
        shares = np.zeros((len(features) - known, outputs if task == "classification" else 2))
        y = y.astype(int)
        if len(classes := np.unique(y)) > 1:
            shares[:, classes] = (
                make(y).fit(inputs[:known], y, weights).predict_proba(inputs[known:])
            )
        else:
            shares[:, classes] = 1
        logs = np.log(np.maximum(shares, _LEAST_PROBABILITY))
        return logs if task == "classification" else logs[:, 1] - logs[:, 0]

    rivals: dict[str, Any] = {"linear": (linear, _standardised(features, codes, known))}
    if (features.shape[1] + codes.shape[1]) * outputs <= _MOST_SEARCHED:
        rivals["trees"] = trees, np.c_[features, np.where(codes < _MOST_CATEGORIES, codes, 0)]
    columns = labels.reshape(known, -1).T
    with warnings.catch_warnings(action="ignore"):  # of the last digits
        return {
            name: np.column_stack([predicted(make, inputs, y) for y in columns])
            for name, (make, inputs) in rivals.items()
        }


def _standardised(features: np.ndarray, codes: np.ndarray, known: int) -> Any:
    """Returns the features in the units of the first rows, and the codes as one-hot columns."""
    from scipy import sparse

    mean, std = (f(features[:known], axis=0, dtype=np.float64) for f in (np.mean, np.std))
    standard = (features - mean) / np.where(std > 0, std, 1)
    one_hot = [sparse.identity(x.max() + 1, format="csr")[x] for x in codes.T]
    return sparse.hstack([sparse.csr_matrix(standard), *one_hot], "csr") if one_hot else standard
