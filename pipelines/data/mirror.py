"""Mirroring an image quickly. NumPy's own `x[:, ::-1]` copies it one short pixel at a time."""

import math
from collections.abc import Callable

import numpy as np

_WORD = 8  # bytes
_LEAST_BYTES = 2**14  # of an image for which the several passes of `_by_words` pay

Mirror = Callable[[np.ndarray, np.ndarray], None]  # (target, source)


def mirror_for(shape: tuple[int, ...], dtype: np.dtype) -> Mirror:
    """Returns a function that copies an image [height, width, channels], mirrored left to right."""
    is_large = math.prod(shape) >= _LEAST_BYTES
    return _by_words(shape) if dtype == np.uint8 and shape[2] == 3 and is_large else _by_channels


def _by_channels(target: np.ndarray, source: np.ndarray) -> None:
    for channel in range(source.shape[2]):
        target[:, :, channel] = source[:, ::-1, channel]


def _by_words(shape: tuple[int, ...]) -> Mirror:
    """Reverses an RGB image's bytes a word at a time, and then undoes that for colours and rows."""
    size = math.prod(shape)
    rounded = size + -size % _WORD
    forwards, backwards = np.zeros(rounded, np.uint8), np.zeros(rounded + 2 * _WORD, np.uint8)
    # Reversed, a pixel is BGR: its red lies two bytes later than it should, and its blue earlier.
    colours = [backwards[_WORD + shift :][:size] for shift in (2, 0, -2)]
    masks = [np.tile(255 * row, size // 3) for row in np.eye(3, dtype=np.uint8)]
    upside_down, colour = np.empty((2, size), np.uint8)

    def mirror(target: np.ndarray, source: np.ndarray) -> None:
        forwards[-size:].reshape(shape)[...] = source
        backwards[_WORD:-_WORD].view("<u8")[...] = forwards.view(">u8")[::-1]
        np.bitwise_and(colours[0], masks[0], upside_down)
        for values, mask in zip(colours[1:], masks[1:], strict=True):
            np.bitwise_or(upside_down, np.bitwise_and(values, mask, colour), upside_down)
        target[...] = upside_down.reshape(shape)[::-1]

    return mirror
