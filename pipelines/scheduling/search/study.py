"""Random and TPE search with Optuna's ask and tell.

The study lives in memory. Its record is the trials' runs, from which a new start rebuilds it.
"""

import itertools
import math
import random
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from annotated_types import Ge, Le

from ropeway.conf.overrides import MAX_TRIALS
from ropeway.conf.space import Choices, Span, dimensions
from ropeway.errors import UserError, missing_extra
from ropeway.pipelines.scheduling.graph import Point, Trial
from ropeway.pipelines.scheduling.search.pruning import Curve, MedianPruner
from ropeway.ranges import Natural, Seed

_DIGITS = 4  # of a drawn number: enough to search with, and short enough to read and type
_CHECKED_COMBINATIONS = 256
_TPE_DRAWS, _DRAWS = 5, 200  # for a new point: by the chosen sampler, and then in all at random
_LISTED_POINTS = 10 * MAX_TRIALS  # a larger space never runs short of new points


class Study:
    """A `Search` that draws points with Optuna, at random or by TPE, and can prune trials."""

    adapts = True

    def __init__(
        self,
        overrides: Sequence[str],
        sampler: Literal["random", "tpe"],
        trials: Annotated[int, Ge(1), Le(MAX_TRIALS)],
        seed: Seed,
        prune: bool,
        startup_trials: Natural,
        warmup_validations: Natural,
    ) -> None:
        try:
            import optuna
        except ImportError as error:
            raise missing_extra(f"sweep={sampler}", "optuna") from error
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._optuna, self._warmup = optuna, warmup_validations
        self._sampler, self._seed, self._prune, self._startup = sampler, seed, prune, startup_trials
        self._dimensions = dimensions(overrides)
        if not self._dimensions:
            raise UserError(
                f"sweep={sampler} has nothing to search. Add, say, "
                "'optimizer.lr=tag(log,interval(1e-4,1))'."
            )
        self._space = {
            dimension.key: self._distribution(dimension) for dimension in self._dimensions
        }
        self._study = optuna.create_study(direction="maximize")  # scores have their goal's sign
        self._asked: dict[int, Any] = {}
        self._points: dict[int, Point] = {}  # by the trial's number
        self._curves: list[Curve] = []  # of the finished trials
        self._all_points = _listed(self._dimensions)
        self.total = min(trials, len(self._all_points or range(trials)))
        self.is_exhausted = self.total < trials
        self.known = _edges(self._dimensions)

    def _distribution(self, dimension: Choices | Span) -> Any:
        kinds = self._optuna.distributions
        if isinstance(dimension, Choices):
            return kinds.CategoricalDistribution(dimension.values)
        if dimension.whole:
            return kinds.IntDistribution(
                dimension.low, dimension.high, dimension.log, dimension.step or 1
            )
        return kinds.FloatDistribution(dimension.low, dimension.high, dimension.log)

    def remember(self, points: Mapping[int, Point]) -> None:
        self._points |= points

    def ask(self, number: int) -> tuple[Point, MedianPruner | None] | None:
        if not (point := self._points.get(number) or self._new_point(number)):
            self.is_exhausted = True
            return None
        pairs = zip(self._dimensions, point, strict=True)
        self._study.enqueue_trial({axis.key: _value(axis, line) for axis, line in pairs})
        self._points[number], self._asked[number] = point, self._study.ask(self._space)
        can_prune = self._prune and len(self._curves) >= self._startup
        return point, MedianPruner(tuple(self._curves), self._warmup) if can_prune else None

    def _new_point(self, number: int) -> Point | None:
        """Seeded by the trial's number, so that a second start draws what the first would have."""
        tried, samplers = set(self._points.values()), self._optuna.samplers
        seeds = random.Random(self._seed * MAX_TRIALS + number)
        for draw in range(_TPE_DRAWS if self._all_points else _DRAWS):
            seed = seeds.getrandbits(32) if draw else (self._seed * MAX_TRIALS + number) % 2**32
            self._study.sampler = (
                samplers.TPESampler(seed=seed, n_startup_trials=self._startup)
                if self._sampler == "tpe" and draw < _TPE_DRAWS
                else samplers.RandomSampler(seed)
            )
            drawn = self._study.ask(self._space)
            self._study.tell(drawn, state=self._optuna.trial.TrialState.FAIL)  # which TPE ignores
            point = tuple(_line(axis, drawn.params[axis.key]) for axis in self._dimensions)
            if point not in tried:
                return point
        untried = [point for point in self._all_points or () if point not in tried]
        return seeds.choice(untried) if untried else None

    def tell(self, trial: Trial) -> None:
        asked, goal = self._asked.pop(trial.number), trial.scored.goal
        examples, scores = trial.curve()
        for seen, value in zip(examples, scores, strict=True):
            asked.report(value, seen)
        score = trial.scored.last(f"best/val/{goal.monitor}")
        if trial.has_finished and score is not None:
            self._study.tell(asked, goal.sign * score)
            self._curves.append((examples, scores))
        else:  # TPE ignores a failed trial, and would go back to where training diverges
            self._study.tell(asked, state=self._optuna.trial.TrialState.PRUNED)


def _listed(space: Sequence[Choices | Span]) -> list[Point] | None:
    """Every point of a space that has few enough."""
    axes: list[Sequence[Any]] = []
    for axis in space:
        if isinstance(axis, Choices):
            axes.append(axis.values)
        elif axis.whole:
            axes.append(range(int(axis.low), int(axis.high) + 1, int(axis.step or 1)))
        else:
            return None
    if math.prod(map(len, axes)) > _LISTED_POINTS:
        return None
    return [tuple(map(_line, space, values)) for values in itertools.product(*axes)]


def _line(dimension: Choices | Span, value: Any) -> str:
    if isinstance(dimension, Span) and not dimension.whole:
        value = min(max(float(f"{value:.{_DIGITS}g}"), dimension.low), dimension.high)
    return f"{dimension.key}={value}"


def _value(dimension: Choices | Span, line: str) -> Any:
    text = line.partition("=")[2]
    return text if isinstance(dimension, Choices) else (int if dimension.whole else float)(text)


def _edges(space: Sequence[Choices | Span]) -> list[Point]:
    """Every choice and both ends of every span: in all combinations, if those are few."""
    axes = [
        [_line(d, x) for x in (d.values if isinstance(d, Choices) else (d.low, d.high))]
        for d in space
    ]
    if math.prod(map(len, axes)) <= _CHECKED_COMBINATIONS:
        return list(itertools.product(*axes))
    first = [axis[0] for axis in axes]
    return [(*first[:i], line, *first[i + 1 :]) for i, axis in enumerate(axes) for line in axis]
