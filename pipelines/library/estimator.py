"""A trained model as a fitted estimator of scikit-learn."""

from typing import TYPE_CHECKING, NoReturn

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from ropeway.errors import UserError
from ropeway.pipelines.tasks.classification import Classification
from ropeway.pipelines.tasks.multilabel import Multilabel
from ropeway.pipelines.tasks.regression import Regression

if TYPE_CHECKING:
    from ropeway.pipelines.library.model import TrainedModel


class _Fitted(BaseEstimator):
    def __init__(self, model: "TrainedModel") -> None:
        self.model = model

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def fit(self, *_: object, **__: object) -> NoReturn:
        raise UserError(
            "The estimator is trained already. Use ropeway.run to train again, and dataset.folds "
            "to cross-validate."
        )

    def _predictions(self, examples: object) -> dict[str, np.ndarray]:
        return self.model._predicted(self.model._task, self.model._read(examples).split)


class Classifier(ClassifierMixin, _Fitted):
    """A model of `task=classification`. Its classes are sorted, as scikit-learn expects."""

    @property
    def classes_(self) -> np.ndarray:
        return np.sort(self._classes)

    def predict(self, examples: object) -> np.ndarray:
        return self._classes[self._task.predicted_classes(self._predictions(examples)["logits"])]

    def predict_proba(self, examples: object) -> np.ndarray:
        return self._task.probabilities(self._predictions(examples))[:, np.argsort(self._classes)]

    @property
    def _task(self) -> Classification:
        assert isinstance(self.model._task, Classification)
        return self.model._task

    @property
    def _classes(self) -> np.ndarray:
        return np.array(self._task.label.decode(np.arange(len(self.model.class_names))))


class Tagger(ClassifierMixin, _Fitted):
    """A model of `task=multilabel`."""

    @property
    def classes_(self) -> np.ndarray:
        return np.arange(self.model._blueprint.output_size)

    def predict(self, examples: object) -> np.ndarray:
        return self._predictions(examples)["labels"]

    def predict_proba(self, examples: object) -> np.ndarray:
        return self._predictions(examples)["probabilities"].astype(np.float64)


class Regressor(RegressorMixin, _Fitted):
    """A model of `task=regression`."""

    def predict(self, examples: object) -> np.ndarray:
        amounts = self._predictions(examples)["predictions"].astype(np.float64)
        return amounts[:, 0] if amounts.shape[1] == 1 else amounts


def estimator_of(model: "TrainedModel") -> BaseEstimator:
    """Returns the estimator for a model's task."""
    for task, kind in (Classification, Classifier), (Multilabel, Tagger), (Regression, Regressor):
        if isinstance(model._task, task):
            return kind(model)
    raise UserError(
        f"{model.name} has no estimator, as it predicts no classes, labels or amounts. Use predict."
    )
