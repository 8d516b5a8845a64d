"""The order of the training examples, which depends only on the seed and the step."""

import functools

import numpy as np

SAMPLING, AUGMENTATION = 1, 2  # ids that keep the two random streams of a step independent


def batch_positions(
    size: int, batch_size: int, seed: int, steps: range, buckets: bytes = b""
) -> np.ndarray:
    """Returns the positions [steps, batch] of these steps' examples, reshuffled each epoch.

    Steps count from 0. The incomplete batch at the end of an epoch is dropped. If each example has
    a byte in `buckets`, those with the same share a batch, and the batches come in any order.
    """
    epochs = (divmod(step, size // batch_size) for step in steps)
    return np.stack([_epoch(size, batch_size, seed, x, buckets)[index] for x, index in epochs])


@functools.lru_cache(maxsize=1)
def _epoch(size: int, batch_size: int, seed: int, epoch: int, buckets: bytes) -> np.ndarray:
    random = np.random.RandomState([seed, epoch])
    order = random.permutation(size)[: size - size % batch_size]
    if not buckets:
        return order.reshape(-1, batch_size)
    order = order[np.argsort(np.frombuffer(buckets, np.uint8)[order], kind="stable")]
    return random.permutation(order.reshape(-1, batch_size))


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
