"""Makes probabilities and intervals mean what they say, from the validation split."""

import math

import numpy as np

# How far the validation split is expected to move the log of the scale, and each offset.
_SCALE_SPREAD, _OFFSET_SPREAD = 0.5, 1.0
_MOST_BINS, _OUTSIDE_A_BIN = 10, 20  # examples of each bin that an interval is expected to miss


def softmax(logits: np.ndarray) -> np.ndarray:
    """Returns the probabilities [examples, classes], in float64."""
    odds = np.exp(logits.astype(np.float64) - logits.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


def scale_and_offsets(
    logits: np.ndarray, classes: np.ndarray, weights: np.ndarray, expected: np.ndarray
) -> tuple[float, np.ndarray]:
    """Returns the values with which `scale * logits + offsets` predicts the classes best.

    They are drawn towards 1 and the `expected` offsets, which matters where examples are few.
    """
    from scipy import optimize, special

    start, rows = np.r_[0, expected], np.arange(len(classes))
    precisions = np.r_[_SCALE_SPREAD, np.full(len(expected), _OFFSET_SPREAD)] ** -2

    def cost(values: np.ndarray) -> tuple[float, np.ndarray]:
        scaled = np.exp(values[0]) * logits.astype(np.float64)
        logs = special.log_softmax(scaled + values[1:], axis=1)
        errors = weights[:, None] * np.exp(logs)  # [examples, classes]
        errors[rows, classes] -= weights
        pull = precisions * (values - start)
        gradient = np.r_[np.vdot(errors, scaled), errors.sum(axis=0)] + pull
        return pull @ (values - start) / 2 - weights @ logs[rows, classes], gradient

    best = optimize.minimize(cost, start, jac=True, method="L-BFGS-B").x
    return float(np.exp(best[0])), best[1:]


def fewest_examples(coverage: float) -> int:
    """Returns the least number of examples whose whole range covers this share of new ones."""
    return math.ceil(round(2 / (1 - coverage), 6)) - 1


def error_bounds(
    predicted: np.ndarray, true: np.ndarray, weights: np.ndarray, coverage: float
) -> np.ndarray:
    """Returns [3, bins]: some predictions, and the errors between which `coverage` lies at each.

    A new error falls below the k-th of n known ones with a chance of k / (n + 1), whatever their
    distribution. That is split conformal prediction, here within bins of similar predictions.
    """
    order = np.argsort(predicted, kind="stable")
    order = order[weights[order] > 0]
    count = np.clip(round(len(order) * (1 - coverage) / _OUTSIDE_A_BIN), 1, _MOST_BINS)
    tails, knots = [(1 - coverage) / 2, (1 + coverage) / 2], []
    for rows in np.array_split(order, count):
        errors, own = true[rows] - predicted[rows], weights[rows]
        ranked = np.argsort(errors)
        ranks = np.cumsum(own[ranked]) + (own.mean() - own[ranked]) / 2  # the k, with weights
        chances = ranks / (own.sum() + own.mean())
        knots.append([np.median(predicted[rows]), *np.interp(tails, chances, errors[ranked])])
    return np.transpose(knots)
