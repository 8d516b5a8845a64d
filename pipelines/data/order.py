"""Which examples make each batch: a function of the seed and the step, and of nothing else."""

import functools

import numpy as np

SAMPLING, AUGMENTATION = 1, 2  # keep the random streams of one step apart


def batch_positions(size: int, batch_size: int, seed: int, steps: range) -> np.ndarray:
    """Returns the positions [steps, batch] of these steps' examples, reshuffled each epoch.

    Steps count from 0. The short batch at an epoch's end is dropped.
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
