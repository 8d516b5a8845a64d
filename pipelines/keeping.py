"""What a worker keeps from job to job. In any other process nothing is kept."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

Value = TypeVar("Value")
_AT_MOST = {"data": 2, "weights": 2, "networks": 4, "programs": 4, "models": 4}
_shelves: dict[str, dict[Hashable, Any]] = {}


def start_keeping() -> None:
    for kind in _AT_MOST:
        _shelves.setdefault(kind, {})


def forget(kind: str) -> None:
    _shelves.get(kind, {}).clear()


def kept(kind: str, key: Hashable, make: Callable[[], Value]) -> Value:
    if (shelf := _shelves.get(kind)) is None:
        return make()
    if key not in shelf and len(shelf) == _AT_MOST[kind]:
        del shelf[next(iter(shelf))]  # the one that was used longest ago
    shelf[key] = shelf.pop(key) if key in shelf else make()
    return shelf[key]
