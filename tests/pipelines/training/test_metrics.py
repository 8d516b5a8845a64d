import numpy as np
import pytest
from sklearn import metrics

from ropeway.pipelines.training.metrics import Predictions, Scorer
from ropeway.pipelines.training.selection import Selection
from tests.driving import job


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize("seed", range(5))
def test_scores_are_scikit_learns(seed):
    random = np.random.default_rng(seed)
    labels, logits = random.choice(5, 30, p=[0.6, 0.3, 0.05, 0.05, 0]), random.normal(size=(30, 6))
    logits[:, 5] = -9  # a class that neither occurs nor is predicted
    predicted = logits.argmax(1)
    assert Scorer({})(Predictions(labels, logits, np.ones(30))) == pytest.approx(
        {
            "loss": 1,
            "accuracy": metrics.accuracy_score(labels, predicted),
            "macro_f1": metrics.f1_score(labels, predicted, average="macro"),
            "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted),
        }
    )


@pytest.mark.parametrize(
    ("overrides", "best_step", "stop_step"),
    [
        ("train.monitor=accuracy train.patience=2", 2, 3),  # the tie goes to the lower loss
        ("train.monitor=loss train.patience=1", 2, 3),
        ("train.monitor=accuracy train.patience=4", 4, None),
        ("train.monitor=accuracy train.patience=1 train.min_delta=0.2", 1, 1),
    ],
)
def test_the_best_step_and_the_early_stop(overrides, best_step, stop_step):
    selection, best, stopped = Selection(job(overrides).config), None, None
    for step, (accuracy, loss) in enumerate([(0.5, 2), (0.6, 1.5), (0.6, 1), (0.55, 3), (0.9, 4)]):
        best = selection.updated(best, step, {"accuracy": accuracy, "loss": loss}, None)
        if selection.out_of_patience(best):
            stopped = step
            break
    assert (best.step, stopped) == (best_step, stop_step)
