"""Linear models of the words in a text: a rival for a run, and a test of what a column tells.

scikit-learn is imported only when it is needed, as that takes seconds.
"""

import itertools
import re
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ropeway.pipelines.data.fields.preprocessing import Wish
from ropeway.pipelines.data.fields.row import CODES, FEATURES
from ropeway.pipelines.data.fields.values import fields_of
from ropeway.pipelines.data.splits import Dataset, Split

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix
    from sklearn.base import BaseEstimator
    from sklearn.feature_extraction.text import TfidfVectorizer

# A word, a character of a script that has no spaces, or a sign such as an emoji.
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]|[^\W\u0e00-\u0eff\u3040-\u9fff]+|[^\w\s.,]")
_MOST_LETTERS, _MOST_TERMS = 20_000, 200_000  # in one text, and in all
_MOST_ROWS, _MOST_CELLS = 50_000, 2_000_000  # for the rival: rows, and rows times outputs
_PENALTIES = (0.3, 1.0, 3.0, 10.0)
_TRIED_ROWS, _FOLDS, _MOST_OUTPUTS = 2000, 4, 100
_LITTLE = 0.02  # of the variance that the other columns leave in the labels
_FEWEST_WORDS = 5  # of a sentence, as opposed to a name
_BEYOND_CHANCE = 2  # standard errors


class BagOfWords:
    """A linear model of the TF-IDF of words and pairs of words, and of a table's plain columns."""

    def __init__(self, data: Dataset, outputs: int) -> None:
        self._schema = data.source.schema
        self._train = data.train.at_most(min(_MOST_ROWS, _MOST_CELLS // outputs))
        self._vectorizers = [_vectorizer().fit(x) for x in self._train.texts.T]
        self._known = self._features(self._train)

    def fits(self, *, is_for_amounts: bool) -> Iterator[Callable[[Split], np.ndarray]]:
        """Yields fitted models from a split to its outputs [rows, outputs], by rising penalty.

        Their outputs are the amounts, or else a margin for each class or label.
        """
        from sklearn.linear_model import Ridge
        from sklearn.svm import LinearSVC

        targets = self._targets(is_for_amounts)
        for penalty in _PENALTIES:
            if is_for_amounts:
                ridge = Ridge(penalty).fit(self._known, targets, self._train.weights)
                weights, biases = ridge.coef_.reshape(targets.shape[1], -1).T, ridge.intercept_
            else:
                weights = np.zeros((self._known.shape[1], targets.shape[1]), np.float32)
                biases = 2.0 * targets[0] - 1  # which stay for a label that never varies
                for index in np.flatnonzero(np.ptp(targets, axis=0)):
                    with warnings.catch_warnings(action="ignore"):  # of its last digits
                        svm = LinearSVC(C=1 / penalty, tol=1e-2, random_state=0)
                        svm.fit(self._known, targets[:, index], self._train.weights)
                    weights[:, index], biases[index] = svm.coef_[0], svm.intercept_[0]
            yield partial(self._outputs, weights, biases)

    def _outputs(self, weights: np.ndarray, biases: np.ndarray, split: Split) -> np.ndarray:
        return self._features(split) @ weights + biases

    def _targets(self, is_for_amounts: bool) -> np.ndarray:
        labels, classes = self._train.labels, len(self._schema.class_names)
        if labels.ndim == 1 and not is_for_amounts:
            labels = labels[:, None] == np.arange(classes)
        return labels.reshape(len(labels), -1).astype(float if is_for_amounts else int)

    def _features(self, split: Split) -> "csr_matrix":
        from scipy import sparse

        pairs = zip(self._vectorizers, split.texts.T, strict=True)
        blocks = [vectorizer.transform(texts) for vectorizer, texts in pairs]
        stored, like = map(fields_of, (split.examples.inputs, self._schema.preprocessing))
        if FEATURES in stored and len((own := like[FEATURES]).stored_shape) == 1:
            standard = (stored[FEATURES][split.rows] - np.array(own.mean)) / np.array(own.std)
            blocks.append(np.nan_to_num(standard).clip(-3, 3) / 3)  # on the scale of TF-IDF
        for index, count in enumerate(self._schema.category_counts):
            blocks.append(sparse.identity(count, format="csr")[stored[CODES][split.rows][:, index]])
        return sparse.hstack(blocks, format="csr")


def telling_columns(data: Dataset) -> list[str]:
    """Returns a table's text columns that tell something of the labels which the others do not.

    A forest predicts a sample of the training split from the plain columns, and each text's words
    must explain some of what it misses. If the forest predicts nothing, sentences are kept anyway,
    as an encoder may see more in them than a count of words does.
    """
    from sklearn.ensemble import RandomForestRegressor
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import GroupKFold, cross_val_predict

    schema, sample = data.source.schema, data.train.at_most(_TRIED_ROWS)
    assert schema.text
    values = {field: x[sample.rows] for field, x in schema.paired(sample.examples.inputs)}
    row = schema.row
    groups = sample.digests if (stated := sample.examples.groups) is None else stated[sample.rows]
    if row is None or len(np.unique(groups)) < 5 * _FOLDS:
        return list(schema.text.columns)
    folds = list(GroupKFold(_FOLDS).split(groups, groups=np.unique(groups, return_inverse=True)[1]))
    targets = _standard_targets(data, sample)
    encoded = row.fit(values[row], rows := np.arange(len(sample)), Wish()).encode(values[row], row)
    plain = np.column_stack([x[rows] for x in encoded.values()])

    def missed(model: "BaseEstimator", features: object, targets: np.ndarray) -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):  # of a single column of targets
            predicted = cross_val_predict(model, features, targets, cv=folds)
        return targets - predicted.reshape(targets.shape)

    forest = RandomForestRegressor(30, min_samples_leaf=5, max_features=0.5, random_state=0)
    residuals = missed(forest, plain, targets)
    before = np.square(residuals).sum(axis=1)
    are_useless = before.mean() > (1 - _LITTLE) * np.square(targets).sum(axis=1).mean()

    def tells(texts: np.ndarray) -> bool:
        if are_useless and np.mean([len(_WORD.findall(x)) for x in texts]) >= _FEWEST_WORDS:
            return True
        ridge = Ridge(_PENALTIES[2], fit_intercept=False, solver="cholesky")
        after = missed(ridge, _vectorizer().fit_transform(texts), residuals)
        gains = before - np.square(after).sum(axis=1)
        chance = _BEYOND_CHANCE * gains.std() / np.sqrt(len(gains))
        return bool(gains.mean() > max(_LITTLE * before.mean(), chance))

    pairs = zip(schema.text.columns, values[schema.text].T, strict=True)
    return [name for name, texts in pairs if tells(texts)]


def _standard_targets(data: Dataset, sample: Split) -> np.ndarray:
    """Returns the labels [rows, outputs] about their mean: the commonest classes, or ranks."""
    from scipy.stats import rankdata

    if data.source.has_one_class_each:
        commonest = np.argsort(-np.bincount(sample.classes), kind="stable")[:_MOST_OUTPUTS]
        targets = (sample.classes[:, None] == commonest).astype(float)
    else:
        targets = rankdata(sample.labels.reshape(len(sample), -1)[:, :_MOST_OUTPUTS], axis=0)
    return targets - targets.mean(axis=0)


def _vectorizer() -> "TfidfVectorizer":
    from sklearn.feature_extraction.text import TfidfVectorizer

    return TfidfVectorizer(analyzer=_terms, sublinear_tf=True, max_features=_MOST_TERMS)


def _terms(text: str) -> list[str]:
    words = _WORD.findall(text[:_MOST_LETTERS].casefold()) or [""]
    return words + [f"{one} {other}" for one, other in itertools.pairwise(words)]
