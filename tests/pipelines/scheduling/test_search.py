"""The points that a sweep draws, how it prunes trials, and which trial wins."""

import pytest

from ropeway.errors import UserError
from ropeway.pipelines.scheduling import ranking
from ropeway.pipelines.scheduling.graph import State, Trial
from ropeway.pipelines.scheduling.search.space import Space
from ropeway.pipelines.scheduling.search.study import Study
from tests.support.driving import composer

SPACE = [
    "a=tag(log,interval(1e-4,1))",
    "b=range(8,33,8)",
    "c=choice(x,[1,2])",
    "d=int(interval(1,3))",
    "e=5",
]


def study(sampler="random", overrides=SPACE):
    return Study(overrides, sampler, 99, 0, False, 5, 1)


def values(point):
    return [line.partition("=")[2] for line in point]


def test_hydras_syntax_spans_the_space():
    search = study()
    a, b, c, d = zip(*(values(search.ask(n)[0]) for n in range(60)), strict=True)
    assert (set(b), set(c), set(d)) == ({"8", "16", "24", "32"}, {"x", "[1,2]"}, {"1", "2", "3"})
    assert all(1e-4 <= float(x) <= 1 for x in a)
    assert 20 < sum(float(x) < 1e-2 for x in a) < 40  # half of the range, on a log scale


def test_a_second_start_draws_the_points_that_the_first_would_have():
    first, second = study(), study()
    points = [first.ask(n)[0] for n in range(4)]
    second.remember(dict(enumerate(points[:2])))
    assert [second.ask(n)[0] for n in range(4)] == points
    assert len(set(points)) == 4


def test_tpe_learns_from_the_validation_score():
    search, distances = study("tpe", ["x=interval(0,10)"]), []
    lowest_loss = composer().job(["train.monitor=loss"])
    for number in range(40):
        point, _ = search.ask(number)
        distances.append(abs(float(values(point)[0]) - 9))
        trial = Trial(point, lowest_loss, number)
        trial.scored.state = State.RAN
        trial.scored.history |= {
            "best/val/loss": {1: distances[-1]},
            "test/loss": {1: -distances[-1]},
        }
        search.tell(trial)
    assert sorted(distances[20:])[10] < 1.5  # the median is 4 by chance


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            "optimizer.lr=0.1,-1 seed=range(20)",
            "In the trial with optimizer.lr=-1 seed=0: optimizer.lr=-1 should",
        ),
        ("model=mlp,lenet", "Did you mean lenet5"),
        ("seed=range(200) train.epochs=range(1,200)", "more than 10,000 trials"),
        ("optimizer.lr=interval(0,1)", "Add sweep=tpe"),
        ("sweep=tpe seed=1", "nothing to search"),
        ("sweep=tpe sweep.trials=99999 seed=0,1", "sweep.trials=99999 should be less"),
        ("sweep=tpe optimizer.lr=tag(log,interval(0,1))", "above 0 for log"),
        ("sweep=random dataset.val_fraction=interval(0.1,1)", "val_fraction=1.0 should be less"),
        ("tracking.experiment=a,b", "holds for the whole sweep"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_worker_starts(overrides, message):
    lines = overrides.split()
    with pytest.raises(UserError, match=message):
        Space(composer().job, lines)


def ended(number, point, loss, overrides=(), state=State.RAN):
    trial = Trial(point, composer().job(["train.monitor=loss", *overrides]), number)
    trial.scored.state = state
    trial.scored.history |= {"best/val/loss": {1: loss}}
    return trial


@pytest.mark.parametrize(
    ("space", "size"),
    [(["a=1,2,3", "b=range(4)"], 12), (["a=interval(0.1,0.1002)"], 3), (["a=range(30)"], 20)],
)
def test_tpe_never_repeats_a_point_and_stops_when_none_is_left(space, size):
    search, points = Study(space, "tpe", 20, 0, False, 2, 1), []
    while len(points) < search.total and (drawn := search.ask(len(points))):
        search.tell(ended(len(points), drawn[0], float(values(drawn[0])[0])))
        points.append(drawn[0])
    assert (len(points), len(set(points)), search.is_exhausted) == (size, size, size < 20)


def test_pruning_compares_trials_after_as_many_examples():
    search = Study(["train.batch_size=8,64"], "tpe", 2, 0, True, 1, 0)
    large = ended(0, search.ask(0)[0], 1.0, ["train.batch_size=64"])
    large.scored.history["val/loss"] = {10: 3.0, 20: 2.0, 30: 1.0}
    search.tell(large)
    _, pruner = search.ask(1)
    # After 960 examples the other stood at 2.5. At its second validation it had seen more.
    assert not pruner([-2.9, -2.4], [480, 960])
    assert pruner([-2.9, -2.6], [480, 960])
    assert not pruner([-9.0], [80])  # nothing is known of the other so early
    assert pruner([-2.9, -2.4])  # a stage that counts no examples is compared by validations


def test_a_setting_wins_by_its_mean_over_seeds_and_not_by_one_lucky_seed():
    losses = {"lucky": (0.1, 0.9), "steady": (0.4, 0.3), "crashing": (0.05, 0.05)}
    points = [((f"a={name}", f"seed={n}"), x[n]) for name, x in losses.items() for n in (0, 1)]
    trials = [ended(number, point, loss) for number, (point, loss) in enumerate(points)]
    trials[-1].scored.state = State.FAILED
    assert ranking.best_of(trials).label == "a=steady seed=1"
