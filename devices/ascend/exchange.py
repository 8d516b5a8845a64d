"""Passing arrays between the processes of one job, through their ranks."""

import hashlib
from collections.abc import Sequence

import numpy as np

from ropeway.devices.ascend.ranks import Arrays, Ranks


def from_everyone(ranks: Ranks, own: np.ndarray) -> np.ndarray:
    """Returns the array of each rank's process, stacked by rank. Every process must call this."""
    layout = ranks.settings.layout
    offers = from_ranks(ranks, range(layout.size), [[own]] * len(layout.cards))
    return np.stack([offer for (offer,) in offers])


def as_on_rank_0(ranks: Ranks, arrays: Arrays) -> Arrays:
    """Returns the first process's arrays.

    The processes compare digests first, and send only the arrays that differ, which is rare.
    """
    digests = from_everyone(ranks, np.array([digest(), *map(digest, arrays)], "S64"))[:, 1:]
    differing = np.flatnonzero((digests != digests[0]).any(axis=0)).tolist()
    if not differing:
        return arrays
    own = [[arrays[n] for n in differing]] * len(ranks.settings.layout.cards)
    replaced = dict(zip(differing, from_ranks(ranks, [0], own)[0], strict=True))
    return [replaced.get(n, x) for n, x in enumerate(arrays)]


def from_ranks(ranks: Ranks, sources: Sequence[int], by_rank: list[Arrays]) -> list[Arrays]:
    """Returns the arrays of each rank in `sources`.

    Every process must call this, with arrays for each of its own ranks. On the CPU, an all-reduce
    can only sum floats. So each source writes its bytes, as 16-bit whole numbers, into its own row
    of a table of zeros, and the sum of the tables loses no bit.
    """
    own, tables = by_rank[0], {}
    for rank, arrays in zip(ranks.settings.layout.cards, by_rank, strict=True):
        content = b"".join(array.tobytes() for array in arrays)
        halves = np.frombuffer(content + bytes(len(content) % 2), np.uint16)
        table = np.zeros((len(sources), len(halves)), np.float32)
        if rank in sources:
            table[sources.index(rank)] = halves
        tables[rank] = [table.ravel()]
    summed = ranks.ask("sum_over_ranks", tables)[0][0]
    ends = np.cumsum([array.nbytes for array in own])
    return [
        [
            row[end - x.nbytes : end].copy().view(x.dtype).reshape(x.shape)
            for x, end in zip(own, ends, strict=True)
        ]
        for row in summed.astype(np.uint16).reshape(table.shape).view(np.uint8)
    ]


def digest(*arrays: np.ndarray) -> str:
    """Returns a hash of the arrays' types, shapes and bits."""
    hashed = hashlib.sha256()
    for array in arrays:
        hashed.update(f"{array.dtype} {array.shape}".encode())
        hashed.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return hashed.hexdigest()
