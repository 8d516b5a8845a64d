"""Fashion-MNIST from Debian's package, for the peers."""

import gzip
from pathlib import Path

import numpy as np

FOLDER = Path("/usr/share/datasets/fashion-mnist")
MEAN, STD = 0.286, 0.353
Examples = tuple[np.ndarray, np.ndarray]  # normalised images [n, side, side], and labels


def read(name: str) -> Examples:
    images, labels = (
        np.frombuffer(gzip.decompress((FOLDER / f"{name}-{kind}-ubyte.gz").read_bytes()), "u1")
        for kind in ("images-idx3", "labels-idx1")
    )
    return images[16:].reshape(-1, 28, 28), labels[8:].astype(np.int64)


def splits(limit: int | None = None, side: int = 28) -> tuple[Examples, Examples, Examples]:
    """Training, validation and test, with the sizes of Ropeway's defaults."""
    (images, labels), test = read("train"), read("t10k")
    parts = (images[6000:][:limit], labels[6000:][:limit]), (images[:6000], labels[:6000]), test
    edges = [(0, 0), *[((side - 28) // 2,) * 2] * 2]
    train, val, test = (
        ((np.pad(x, edges).astype(np.float32) / 255 - MEAN) / STD, y) for x, y in parts
    )
    return train, val, test
