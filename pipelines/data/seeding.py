"""The global random generators of Python, NumPy and PyTorch, from which users' code draws."""

import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import Generator

_lock = threading.RLock()  # as all threads share the generators
# The seed and the step of the training batch that this thread is reading, if it is one.
draw: ContextVar[tuple[int, ...]] = ContextVar("draw", default=())
# Words of the Mersenne Twister's state that give a draw of 0.001, and one just below 1.
_LOW_WORD, _HIGH_WORD = 1, 0x12DD9BB3


@contextmanager
def drawn_for(seed: int, step: int) -> Iterator[None]:
    """Makes the examples that are read inside it those of one training step."""
    token = draw.set((seed, step))
    try:
        yield
    finally:
        draw.reset(token)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the generators for this thread alone, and puts their states back afterwards."""
    with _lock:
        python, numpy = random.getstate(), np.random.get_state()
        try:
            with torch_seeded(seed):
                reseed(seed)
                yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


@contextmanager
def torch_seeded(seed: int) -> Iterator[None]:
    """Seeds PyTorch's generator, if PyTorch is loaded, and puts its state back afterwards."""
    if not (torch := _torch()):
        yield
        return
    before = torch.get_state()
    torch.manual_seed(seed)
    try:
        yield
    finally:
        torch.set_state(before)


def reseed(seed: int) -> None:
    """Starts the generators afresh, inside `seeded`."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := _torch():
        torch.manual_seed(seed)


def skew(*, is_high: bool) -> None:
    """Makes Python's and NumPy's next 312 uniform draws all low or all high, inside `seeded`."""
    words = (_HIGH_WORD if is_high else _LOW_WORD,) * 624
    random.setstate((3, (*words, 0), None))
    np.random.set_state(("MT19937", np.array(words, np.uint32), 0, 0, 0.0))


def states() -> tuple[object, ...]:
    """Returns a value that changes whenever anything draws from a generator. PyTorch's is last."""
    torch, numpy = _torch(), np.random.get_state(legacy=False)["state"]
    of_torch = torch and torch.get_state().numpy().tobytes()
    return random.getstate(), numpy["key"].tobytes(), numpy["pos"], of_torch


def _torch() -> "Generator | None":
    return getattr(sys.modules.get("torch"), "default_generator", None)
