"""The default gate, against scikit-learn's trivial guesses."""

import numpy as np
import pytest
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.metrics import accuracy_score, root_mean_squared_error

from ropeway.errors import RunFailed
from tests.support.driving import ropeway, stage, train

DATA = "dataset=npz dataset.path=rows.npz model=mlp optimizer=adam train.steps=100"
GATE = "pipeline=gate from_run=latest pipeline.threshold"


def write_rows(label_of):
    """Returns training and validation labels. The inputs are noise."""
    x = np.random.default_rng(0).normal(size=(200, 2))
    y = label_of(x)
    np.savez("rows.npz", x_train=x[:130], y_train=y[:130], x_val=x[130:], y_val=y[130:])
    return y[:130], y[130:]


@pytest.mark.parametrize(
    ("label_of", "settings", "dummy", "score"),
    [
        (
            lambda x: (np.arange(200) % 10 == 0).astype(int),
            "optimizer.lr=0.01",
            DummyClassifier(),
            accuracy_score,
        ),
        (
            lambda x: x[:, 0] * x[:, 1],
            "optimizer.lr=0 train.monitor=loss",
            DummyRegressor(),
            root_mean_squared_error,
        ),
    ],
    ids=["the commonest class", "no better than the mean"],
)
def test_a_guess_passes_only_a_stated_threshold(label_of, settings, dummy, score, mlflow):
    known, held_out = write_rows(label_of)
    ropeway(f"{DATA} {settings} dataset.test_fraction=0")
    guessed = score(held_out, dummy.fit(known, known).predict(held_out))
    with pytest.raises(RunFailed, match=f"no better than a trivial guess, .* is {guessed:.4f}"):
        train(f"{DATA} {settings} dataset.test_fraction=0 {GATE}=auto")
    stated = 0.5 if score is accuracy_score else 99
    passed = train(f"{DATA} {settings} dataset.test_fraction=0 {GATE}={stated}")
    assert passed.tags["gate.verdict"] == "open"
    with stage(f"{DATA} {settings} dataset.test_fraction=0 {GATE}=auto debug=quick") as gate:
        assert (gate.threshold, gate.baseline) == (None, None)


def test_a_regression_that_has_learnt_passes(mlflow):
    write_rows(lambda x: x[:, 0])
    ropeway(f"{DATA} optimizer.lr=0.01")
    assert train(f"{DATA} {GATE}=auto").tags["gate.verdict"] == "open"
