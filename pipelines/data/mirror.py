"""Mirroring an image quickly. NumPy's own `x[:, ::-1]` copies it one short pixel at a time."""

import math
from collections.abc import Callable

import numpy as np

_WORD = 8  # bytes
_LEAST_BYTES = 2**14  # in smaller images, the several passes of `_by_words` do not pay off

Mirror = Callable[[np.ndarray], None]


def mirror_for(shape: tuple[int, ...], dtype: np.dtype) -> Mirror:
    """Returns a function that mirrors an image [height, width, channels] in place."""
    is_rgb = dtype == np.uint8 and shape[2] == 3
    if is_rgb and math.prod(shape) >= _LEAST_BYTES and shape[1] % _WORD == 0:
        return _by_words(*shape[:2])
    return _by_channels


def _by_channels(image: np.ndarray) -> None:
    for channel in range(image.shape[2]):
        image[:, :, channel] = image[:, ::-1, channel]


def _by_words(height: int, width: int) -> Mirror:
    """Returns a mirror that reverses each row's bytes, 8 at a time, and then restores RGB order."""
    size, rows = height * width * 3, math.gcd(height, 16)
    blocks = -1, rows * width * 3  # so that the masks are small enough for the CPU's cache
    backwards = np.zeros(size + 2 * _WORD, np.uint8)
    words = backwards[_WORD:-_WORD].view("<u8").reshape(height, -1)
    # Reversed, a pixel is BGR: its red lies two bytes later than it should, and its blue earlier.
    colours = [backwards[_WORD + shift :][:size].reshape(blocks) for shift in (2, 0, -2)]
    masks = np.tile(255 * np.eye(3, dtype=np.uint8), rows * width)
    colour = np.empty_like(colours[0])

    def mirror(image: np.ndarray) -> None:
        flat = image.reshape(blocks, copy=False)
        words[...] = flat.reshape(height, -1).view(">u8")[:, ::-1]
        np.bitwise_and(colours[0], masks[0], flat)
        for values, mask in zip(colours[1:], masks[1:], strict=True):
            flat |= np.bitwise_and(values, mask, colour)

    return mirror
