"""Random and TPE search with Optuna's ask and tell, and the pruning of poor trials.

The study lives only in memory. A continued sweep rebuilds it from the trials' runs.
"""

import itertools
import math
import random
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from annotated_types import Ge, Le

from ropeway.conf.overrides import MAX_TRIALS, Choices, Dimension, Span, dimensions
from ropeway.errors import UserError, missing_extra
from ropeway.pipelines.scheduling.graph import Point, Trial
from ropeway.ranges import Natural, Seed

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution

Curve = tuple[Sequence[int], Sequence[float]]  # the examples seen and the score at each validation
_DIGITS = 4  # significant digits of a drawn number: enough to search, few enough to type
_CHECKED_COMBINATIONS = 256
# The attempts to draw an untried point: the first few by the chosen sampler, the rest at random.
_TPE_DRAWS, _DRAWS = 5, 200
_MAX_LISTED_POINTS = 10 * MAX_TRIALS  # a larger space never runs short of new points


@dataclass(frozen=True)
class MedianPruner:
    """A `Pruner` that compares a trial's best score with the median of finished trials' scores.

    The finished trials' scores are taken after the same number of examples, so that different batch
    sizes compare fairly.
    """

    finished: Sequence[Curve]
    warmup_validations: int

    def __call__(self, scores: Sequence[float], examples: Sequence[int] | None = None) -> bool:
        if len(scores) <= self.warmup_validations:
            return False
        if examples is None:
            index = len(scores) - 1
            others = [theirs[index] for _, theirs in self.finished if index < len(theirs)]
        else:
            others = [_score_after(curve, examples[-1]) for curve in self.finished]
        others = [score for score in others if not math.isnan(score)]
        best = max((score for score in scores if not math.isnan(score)), default=-math.inf)
        return bool(others) and best < statistics.median(others)


def _score_after(curve: Curve, examples: int) -> float:
    """Interpolates the score after this many examples. It is NaN before the first validation."""
    import numpy as np

    return float(np.interp(examples, *curve, left=math.nan)) if curve[0] else math.nan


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
        self._study = optuna.create_study(direction="maximize")  # `tell` signs the scores
        self._optuna_trials: dict[int, optuna.Trial] = {}
        self._points: dict[int, Point] = {}  # by the trial's number
        self._curves: list[Curve] = []  # of the finished trials
        self._all_points = _list_points(self._dimensions)
        self.total = min(trials, len(self._all_points or range(trials)))
        self.is_exhausted = self.total < trials
        self.known = _edge_points(self._dimensions)

    def _distribution(self, dimension: Dimension) -> "BaseDistribution":
        kinds = self._optuna.distributions
        if isinstance(dimension, Choices):
            return kinds.CategoricalDistribution(dimension.values)
        if dimension.whole:
            return kinds.IntDistribution(
                int(dimension.low), int(dimension.high), dimension.log, dimension.step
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
        self._points[number], self._optuna_trials[number] = point, self._study.ask(self._space)
        can_prune = self._prune and len(self._curves) >= self._startup
        return point, MedianPruner(tuple(self._curves), self._warmup) if can_prune else None

    def _new_point(self, number: int) -> Point | None:
        """Draws a point that has not been tried, or returns None if it finds none.

        The seed depends on the trial's number, so that a continued sweep draws the points that an
        uninterrupted one would have.
        """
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
            self._study.tell(drawn, state=self._optuna.trial.TrialState.FAIL)  # TPE ignores these
            point = tuple(_override(axis, drawn.params[axis.key]) for axis in self._dimensions)
            if point not in tried:
                return point
        untried = [point for point in self._all_points or () if point not in tried]
        return seeds.choice(untried) if untried else None

    def tell(self, trial: Trial) -> None:
        optuna_trial, goal = self._optuna_trials.pop(trial.number), trial.scored.goal
        examples, scores = trial.curve()
        for seen, value in zip(examples, scores, strict=True):
            optuna_trial.report(value, seen)
        score = trial.scored.last(f"best/val/{goal.monitor}")
        if trial.has_finished and score is not None:
            self._study.tell(optuna_trial, goal.sign * score)
            self._curves.append((examples, scores))
        else:  # not FAIL, which TPE ignores: it would return to where training diverges
            self._study.tell(optuna_trial, state=self._optuna.trial.TrialState.PRUNED)


def _list_points(space: Sequence[Dimension]) -> list[Point] | None:
    """Returns every point of a space, or None if the space is continuous or too large."""
    axes: list[Sequence[str | int]] = []
    for axis in space:
        if isinstance(axis, Choices):
            axes.append(axis.values)
        elif axis.whole:
            axes.append(range(int(axis.low), int(axis.high) + 1, axis.step))
        else:
            return None
    if math.prod(map(len, axes)) > _MAX_LISTED_POINTS:
        return None
    return [tuple(map(_override, space, values)) for values in itertools.product(*axes)]


def _override(dimension: Dimension, value: str | float) -> str:
    if isinstance(dimension, Span) and not dimension.whole:
        value = min(max(float(f"{value:.{_DIGITS}g}"), dimension.low), dimension.high)
    return f"{dimension.key}={value}"


def _value(dimension: Dimension, line: str) -> str | float:
    text = line.partition("=")[2]
    return text if isinstance(dimension, Choices) else (int if dimension.whole else float)(text)


def _edge_points(space: Sequence[Dimension]) -> list[Point]:
    """Returns points that cover every choice and both ends of every span.

    They are all the combinations if those are few, and otherwise vary one dimension at a time.
    """
    axes = [
        [_override(d, x) for x in (d.values if isinstance(d, Choices) else (d.low, d.high))]
        for d in space
    ]
    if math.prod(map(len, axes)) <= _CHECKED_COMBINATIONS:
        return list(itertools.product(*axes))
    first = [axis[0] for axis in axes]
    return [(*first[:i], line, *first[i + 1 :]) for i, axis in enumerate(axes) for line in axis]
