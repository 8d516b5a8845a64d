"""Every built-in metric against scikit-learn's, on the same predictions."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as oracle
from sklearn.dummy import DummyClassifier, DummyRegressor

from ropeway.pipelines.tasks import metrics
from tests.support import own_tasks as own
from tests.support.driving import stage
from tests.support.own_tasks import using


def scored(dataset, model=own.Linear, overrides=""):
    """An untrained model's scores, with the labels and predictions. The last batch is short."""
    with stage(f"{using(dataset, model)} train.batch_size=8 {overrides}") as built:
        weights, split = built.assembly.weights(), built.assembly.data.test
        assert len(split) % 8
        return built.scorer(weights, split), split.labels, built.scorer.predictor()(weights, split)


@pytest.mark.parametrize("dataset", [own.two_classes, own.four_classes])
def test_classification(dataset):
    scores, labels, predictions = scored(dataset)
    probabilities = predictions["probabilities"]
    predicted = probabilities.argmax(axis=1)
    expected = {
        "loss": oracle.log_loss(labels, probabilities),
        "accuracy": oracle.accuracy_score(labels, predicted),
        "macro_f1": oracle.f1_score(labels, predicted, average="macro"),
        "balanced_accuracy": oracle.balanced_accuracy_score(labels, predicted),
        "brier": np.square(probabilities - np.eye(probabilities.shape[1])[labels]).sum(1).mean(),
    }
    if dataset is own.two_classes:
        expected["brier"] = oracle.brier_score_loss(labels, probabilities[:, 1])
        expected["roc_auc"] = oracle.roc_auc_score(labels, probabilities[:, 1])
        expected["average_precision"] = oracle.average_precision_score(labels, probabilities[:, 1])
    assert scores == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("dataset", [own.one_amount, own.two_amounts])
def test_regression(dataset):
    scores, labels, predictions = scored(dataset)
    pair = labels, predictions["predictions"].astype(float)
    assert {name: scores[name] for name in ("rmse", "mae", "r2")} == pytest.approx(
        {
            "rmse": oracle.root_mean_squared_error(*pair),
            "mae": oracle.mean_absolute_error(*pair),
            "r2": oracle.r2_score(*pair),
        },
        rel=1e-5,
    )


@pytest.mark.parametrize(
    ("setting", "loss"),
    [
        ("task.loss=squared", lambda x: x**2 / 2),
        ("task.loss=absolute", np.abs),
        ("task.loss=huber task.huber_delta=0.5", lambda x: _huber(0.5, x)),
    ],
)
def test_a_regressions_loss_is_that_of_standardised_labels(setting, loss):
    scores, labels, predictions = scored(own.one_amount, overrides=f"task=regression {setting}")
    with stage(using(own.one_amount, own.Linear)) as built:
        std = built.assembly.data.train.labels.std()
    errors = (predictions["predictions"][:, 0] - labels) / std
    assert scores["loss"] == pytest.approx(loss(errors).mean(), rel=1e-5)


def _huber(delta, errors):
    from scipy.special import huber

    return huber(delta, errors)


@pytest.mark.parametrize("threshold", [0.5, 0.3])
def test_multilabel(threshold):
    setting = f"task=multilabel task.threshold={threshold}"
    scores, labels, predictions = scored(own.three_labels, overrides=setting)
    probabilities = predictions["probabilities"]
    given = probabilities >= threshold
    assert (predictions["labels"] == given).all()
    assert scores == pytest.approx(
        {
            "loss": oracle.log_loss(labels.ravel(), probabilities.ravel()),
            "micro_f1": oracle.f1_score(labels, given, average="micro"),
            "macro_f1": oracle.f1_score(labels, given, average="macro"),
            "average_precision": oracle.average_precision_score(labels, probabilities),
            "brier": oracle.brier_score_loss(labels.ravel(), probabilities.ravel()),
        },
        rel=1e-5,
    )


def test_segmentation_leaves_out_the_ignored_pixels():
    from scipy.special import softmax

    scores, labels, predictions = scored(own.masks, own.Pixelwise)
    counts = labels != 255
    pair = labels[counts], predictions["mask"][counts]
    assert scores == pytest.approx(
        {
            "loss": oracle.log_loss(pair[0], softmax(predictions["logits"][counts], axis=1)),
            "miou": oracle.jaccard_score(*pair, average="macro"),
            "dice": oracle.f1_score(*pair, average="macro"),
            "accuracy": oracle.accuracy_score(*pair),
        },
        rel=1e-5,
    )


def test_a_threshold_decides_between_two_classes():
    setting = "task=classification task.threshold=0.3"
    scores, labels, predictions = scored(own.two_classes, overrides=setting)
    positive = predictions["probabilities"][:, 1]
    expected = oracle.accuracy_score(labels, positive >= 0.3)
    assert scores["accuracy"] == pytest.approx(expected)
    assert expected != oracle.accuracy_score(labels, positive >= 0.5)


def baseline(dataset, model=own.Linear):
    """The baseline's test scores, with the labels of training and of the test."""
    with stage(using(dataset, model)) as built:
        data = built.assembly.data
        found = built.assembly.task.baseline(data.train, data.test)
    return found, data.train.labels, data.test.labels


def test_the_baseline_of_a_regression_is_the_training_mean():
    found, known, labels = baseline(own.two_amounts)
    pair = labels, DummyRegressor().fit(known, known).predict(labels)
    scores = oracle.root_mean_squared_error, oracle.mean_absolute_error, oracle.r2_score
    expected = dict(zip(("rmse", "mae", "r2"), (score(*pair) for score in scores), strict=True))
    assert found == pytest.approx(expected, rel=1e-4)


def test_the_baseline_of_several_labels_gives_them_all():
    found, _, labels = baseline(own.three_labels)
    expected = oracle.f1_score(labels, np.ones_like(labels), average="micro")
    assert found["micro_f1"] == pytest.approx(expected)


def test_the_baseline_of_masks_is_the_commonest_class():
    found, *masks = baseline(own.masks, own.Pixelwise)
    known, labels = (x[x != 255] for x in masks)
    pair = labels, DummyClassifier().fit(known, known).predict(labels)
    expected = oracle.jaccard_score(*pair, average="macro"), oracle.accuracy_score(*pair)
    assert (found["miou"], found["accuracy"]) == pytest.approx(expected)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 4), st.integers(0, 3)), max_size=20))
def test_rankings_with_ties_and_weights(rows):
    truth, scores, weights = map(np.array, zip((True, 2, 1), (False, 2, 1), *rows, strict=True))
    for name in "roc_auc", "average_precision":
        expected = getattr(oracle, f"{name}_score")(truth, scores, sample_weight=weights / 10)
        assert getattr(metrics, name)(truth, scores, weights / 10) == pytest.approx(expected)
