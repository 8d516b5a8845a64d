import numpy as np

from ropeway import Examples, Source

STROKES = {"upright": (1, 0), "flat": (0, 1), "slanted": (1, 1)}


def load(count: int, split_seed: int) -> Source:
    """Short strokes on noise. Ropeway cuts the validation and test splits."""
    random = np.random.RandomState(split_seed)
    images = random.randint(0, 90, (count, 12, 12, 1)).astype(np.uint8)
    labels = np.arange(count) % len(STROKES)
    for image, label in zip(images, labels, strict=True):
        rows, columns = (random.randint(0, 8, 2) + np.outer(range(5), [*STROKES.values()][label])).T
        image[rows, columns] = 255
    return Source(Examples(images, labels), tuple(STROKES), max_value=255, origin="shapes.py")
