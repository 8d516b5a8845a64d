import numpy as np
from sklearn.datasets import load_digits

from ropeway.pipelines.data.source import Examples, Source


def load() -> Source:
    digits = load_digits()
    return Source(
        Examples(digits.images.astype(np.uint8)[..., None], digits.target),
        class_names=tuple(map(str, digits.target_names)),
        max_value=16,
        origin="sklearn.datasets.load_digits",
    )
