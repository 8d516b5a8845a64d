"""Random and TPE search with Optuna's ask and tell.

The study lives in memory. Its record is the trials' runs, from which a new start rebuilds it.
"""

import copy
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from annotated_types import Ge, Le

from ropeway.conf.overrides import MAX_TRIALS
from ropeway.conf.space import Choices, Span, dimensions
from ropeway.errors import UserError, missing_extra
from ropeway.pipelines.sweeps.search import Point
from ropeway.pipelines.sweeps.trial import State, Trial
from ropeway.ranges import Natural, Seed

_DIGITS = 4  # of a drawn number: enough to search with, and short enough to read and type
_CHECKED_COMBINATIONS = 256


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
        self._optuna, self.total = optuna, trials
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
        self._study = optuna.create_study(
            direction="maximize",  # scores come with their goal's sign
            pruner=optuna.pruners.MedianPruner(startup_trials, warmup_validations),
        )
        self._asked: dict[int, Any] = {}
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

    def ask(self, number: int, point: Point | None) -> tuple[Point, "_Pruner | None"]:
        # Seeded anew for each trial, so that a second start does not draw the first points again.
        seed, samplers = (self._seed * MAX_TRIALS + number) % 2**32, self._optuna.samplers
        self._study.sampler = (
            samplers.TPESampler(seed=seed, n_startup_trials=self._startup)
            if self._sampler == "tpe"
            else samplers.RandomSampler(seed)
        )
        if point is not None:
            pairs = zip(self._dimensions, point, strict=True)
            self._study.enqueue_trial(
                {dimension.key: _value(dimension, line) for dimension, line in pairs}
            )
        trial = self._asked[number] = self._study.ask(self._space)
        point = point or tuple(
            _line(dimension, trial.params[dimension.key]) for dimension in self._dimensions
        )
        return point, _Pruner(copy.deepcopy(trial)) if self._prune else None

    def tell(self, trial: Trial) -> None:
        asked, states = self._asked.pop(trial.number), self._optuna.trial.TrialState
        goal = trial.goal
        for index, (_, value) in enumerate(sorted(trial.history[f"val/{goal.monitor}"].items())):
            asked.report(goal.sign * value, index)
        score = trial.last(f"best/val/{goal.monitor}")
        if trial.state is State.FINISHED and score is not None and math.isfinite(score):
            self._study.tell(asked, goal.sign * score)
        else:  # TPE ignores a failed trial, and would go back to where training diverges
            self._study.tell(asked, state=states.PRUNED)


@dataclass
class _Pruner:
    """Goes to the worker with a copy of the study, so that it need not ask the leader."""

    trial: Any
    reported: int = 0

    def __call__(self, scores: Sequence[float]) -> bool:
        for index in range(self.reported, len(scores)):
            self.trial.report(scores[index], index)
        self.reported = len(scores)
        return bool(self.trial.should_prune())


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
