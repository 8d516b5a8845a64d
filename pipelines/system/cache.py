"""What a worker keeps from job to job, so that it loads and traces each thing once."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, Literal, TypeVar

from ropeway.devices.memory import usable_memory

Value = TypeVar("Value")
Kind = Literal["data", "schemas", "weights", "features", "networks", "programs", "models"]

# A sweep checks all its jobs before the first one runs, so many are traced before any is used.
_MOST_ENTRIES = 64
_MOST_COMPILED = 8  # fewer, because a compiled program holds its state on the device
_MEMORY_FRACTION = 1 / 8  # of usable memory, for each kind; a value's size is its `nbytes`
_ALWAYS_KEPT = 2  # values of a kind, however large, since a gate scores two sets of weights


class Cache:
    """A cache of values by kind and key. A full kind drops its least recently used value."""

    def __init__(self) -> None:
        self._most_bytes = usable_memory() * _MEMORY_FRACTION
        self._entries: dict[Kind, dict[Hashable, Any]] = defaultdict(dict)

    def get(self, kind: Kind, key: Hashable, make: Callable[[], Value]) -> Value:
        """Returns the value under this key, and calls `make` for it if it is not cached."""
        entries = self._entries[kind]
        value = entries[key] = entries.pop(key) if key in entries else make()
        compiled = [name for name, x in entries.items() if getattr(x, "is_compiled", False)]
        for name in compiled[:-_MOST_COMPILED]:
            del entries[name]
        while len(entries) > _ALWAYS_KEPT and self._is_full(entries):
            del entries[next(iter(entries))]
        return value

    def forget(self, kind: Kind) -> None:
        """Drops all values of one kind."""
        self._entries[kind].clear()

    def _is_full(self, entries: dict[Hashable, Any]) -> bool:
        size = sum(getattr(x, "nbytes", 0) for x in entries.values())
        return len(entries) > _MOST_ENTRIES or size > self._most_bytes
