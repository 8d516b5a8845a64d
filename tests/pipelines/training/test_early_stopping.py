import pytest

from ropeway.pipelines.training.rules import EarlyStopping


@pytest.mark.parametrize(
    ("rule", "best_step", "stop_step"),
    [
        (EarlyStopping("accuracy", "max", 2), 2, 3),  # the tie goes to the lower loss
        (EarlyStopping("loss", "min", 1), 2, 3),
        (EarlyStopping("accuracy", "max", 4), 4, None),
        (EarlyStopping("accuracy", "max", 1, min_delta=0.2), 1, 1),
    ],
)
def test_the_best_step_and_the_early_stop(rule, best_step, stop_step):
    best, stopped = None, None
    for step, (accuracy, loss) in enumerate([(0.5, 2), (0.6, 1.5), (0.6, 1), (0.55, 3), (0.9, 4)]):
        best = rule.updated(best, step, {"accuracy": accuracy, "loss": loss}, None)
        if rule.out_of_patience(best):
            stopped = step
            break
    assert (best.step, stopped) == (best_step, stop_step)
