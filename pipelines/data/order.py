"""The order of the training examples, which depends only on the seed and the step."""

import functools

import numpy as np

SAMPLING, AUGMENTATION = 1, 2  # ids that keep the two random streams of a step independent


def batch_positions(size: int, batch_size: int, seed: int, steps: range) -> np.ndarray:
    """Returns the positions [steps, batch] of these steps' examples, reshuffled each epoch.

    Steps count from 0. The incomplete batch at the end of an epoch is dropped.
    """
    batches = []
    for step in steps:
        epoch, index = divmod(step, size // batch_size)
        batches.append(_shuffled(size, seed, epoch)[index * batch_size : (index + 1) * batch_size])
    return np.stack(batches)


@functools.lru_cache(maxsize=1)
def _shuffled(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch]).permutation(size)


def balanced_positions(strata: np.ndarray, batch_size: int, seed: int, steps: range) -> np.ndarray:
    """Returns positions [steps, batch] drawn with replacement, each stratum equally likely."""
    grouped = np.argsort(strata, kind="stable")
    _, first, size = np.unique(strata[grouped], return_index=True, return_counts=True)
    batches = []
    for step in steps:
        random = np.random.RandomState([seed, step, SAMPLING])
        chosen = random.randint(len(size), size=batch_size)
        batches.append(grouped[first[chosen] + random.randint(size[chosen])])
    return np.stack(batches)
