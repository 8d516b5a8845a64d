"""Messages between Ropeway and a rank: a line of JSON, then the bytes of the arrays it lists.

They avoid pickle, since the two sides have different versions of Python and NumPy.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from io import BufferedRWPair
from typing import Any

import numpy as np


def send(stream: BufferedRWPair, fields: dict[str, Any], arrays: Sequence[np.ndarray] = ()) -> None:
    """Writes one message, made of these fields and arrays."""
    layout = [(array.dtype.str, array.shape) for array in arrays]
    stream.write(json.dumps([fields, layout]).encode() + b"\n")
    for array in arrays:
        stream.write(array.tobytes())
    stream.flush()


def receive(stream: BufferedRWPair) -> tuple[dict[str, Any], list[np.ndarray]]:
    """Reads one message's fields and arrays. Raises `EOFError` if the stream ends first."""
    line = stream.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    fields, layout = json.loads(line)
    arrays = [np.empty(shape, dtype) for dtype, shape in layout]
    for array in arrays:
        if stream.readinto(array.reshape(-1).view(np.uint8).data) != array.nbytes:
            raise EOFError
    return fields, arrays
