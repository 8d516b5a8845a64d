"""A split's scores: the task's metrics, and the user's functions of labels and predictions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ropeway.pipelines.data.splits import Split
from ropeway.pipelines.tasks.task import Evaluation, Task
from ropeway.pipelines.training.evaluation import Evaluator, Predictor
from ropeway.pipelines.training.state import Weights


@dataclass(frozen=True, eq=False)
class Scorer:
    """Scores weights on a split. It makes predictions only if there are `user_metrics`."""

    task: Task
    evaluator: Evaluator
    predictor: Callable[[], Predictor]
    user_metrics: Mapping[str, Callable[..., float]] = field(default_factory=dict)

    def __call__(self, weights: Weights, split: Split) -> dict[str, float]:
        return self.scores(weights, self.evaluate(weights, split))

    def evaluate(self, weights: Weights, split: Split) -> Evaluation:
        """Returns what the task's losses give for a split, with any correction of the task's."""
        evaluation = self.evaluator(weights, split)
        return self.task.refined(evaluation, lambda: self.predictor().stream(weights, split))

    def scores(self, weights: Weights, evaluation: Evaluation) -> dict[str, float]:
        """Returns an evaluation's scores: the loss first, then the task's metrics in order."""
        unordered, split = evaluation.means | self.task.scores(evaluation), evaluation.split
        order = ("loss", *self.task.directions, *unordered)
        scores = {name: unordered[name] for name in order if name in unordered}
        if self.user_metrics:
            arguments = self.task.metric_arguments(split, self.predictor()(weights, split))
            named = {} if split.examples.weights is None else {"sample_weight": split.weights}
            scores |= {name: x(*arguments, **named) for name, x in self.user_metrics.items()}
        return {name: float(score) for name, score in scores.items()}
