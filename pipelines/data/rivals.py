"""scikit-learn's linear model and boosted trees, fitted to a table in a process of their own.

That process imports only this module, and so neither JAX nor the user's code.
"""

import shutil
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ropeway import disk_cache

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix
    from sklearn.base import BaseEstimator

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
    known = len(labels)
    inputs = {"linear": _standardised(features, codes, known)}
    if (features.shape[1] + codes.shape[1]) * outputs <= _MOST_SEARCHED:
        inputs["trees"] = np.c_[features, np.where(codes < _MOST_CATEGORIES, codes, 0)]
    are_codes = np.arange(features.shape[1] + codes.shape[1]) >= features.shape[1]

    def predicted(rival: str, y: np.ndarray) -> np.ndarray:
        old, new = inputs[rival][:known], inputs[rival][known:]
        if task == "regression":
            return _regressor(rival, are_codes).fit(old, y, weights).predict(new)
        y = y.astype(int)
        classes, sizes = np.unique(y, return_counts=True)
        shares = np.zeros((new.shape[0], outputs if task == "classification" else 2))
        if len(classes) > 1:
            model = _classifier(rival, are_codes, can_hold_out=bool(sizes.min() > 1))
            shares[:, classes] = model.fit(old, y, weights).predict_proba(new)
        else:
            shares[:, classes] = 1
        logs = np.log(np.maximum(shares, _LEAST_PROBABILITY))
        return logs if task == "classification" else logs[:, 1] - logs[:, 0]

    columns = labels.reshape(known, -1).T
    with warnings.catch_warnings(action="ignore"):  # of the last digits
        return {rival: np.column_stack([predicted(rival, y) for y in columns]) for rival in inputs}


def _regressor(rival: str, are_codes: np.ndarray) -> "BaseEstimator":
    from sklearn import ensemble, linear_model

    if rival == "linear":
        return linear_model.Ridge()
    return ensemble.HistGradientBoostingRegressor(categorical_features=are_codes, random_state=0)


def _classifier(rival: str, are_codes: np.ndarray, *, can_hold_out: bool) -> "BaseEstimator":
    from sklearn import ensemble, linear_model

    if rival == "linear":
        return linear_model.LogisticRegression(max_iter=300)
    return ensemble.HistGradientBoostingClassifier(
        early_stopping=can_hold_out and "auto", categorical_features=are_codes, random_state=0
    )


def _standardised(features: np.ndarray, codes: np.ndarray, known: int) -> "np.ndarray | csr_matrix":
    """Returns the features in the units of the first rows, and the codes as one-hot columns."""
    from scipy import sparse

    mean, std = (f(features[:known], axis=0, dtype=np.float64) for f in (np.mean, np.std))
    standard = (features - mean) / np.where(std > 0, std, 1)
    one_hot = [sparse.identity(x.max() + 1, format="csr")[x] for x in codes.T]
    return sparse.hstack([sparse.csr_matrix(standard), *one_hot], "csr") if one_hot else standard
