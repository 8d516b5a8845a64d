"""Walking through settings that are plain nested dicts and lists."""

from collections.abc import Iterator
from typing import Any

Place = tuple[str | int, ...]  # the keys and indices that lead to a value


def flattened(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns nested dicts as one with dotted keys: `{"a": {"b": 1}}` gives `{"a.b": 1}`."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def is_within(key: str, *sections: str) -> bool:
    """Returns whether a dotted key is one of the sections, or lies below one."""
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def leaves(value: object, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Yields the place and the value of all that is neither a dict nor a list."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*place, key))
    else:
        yield place, value


def is_users_target(target: str) -> bool:
    """Returns whether a `_target_` lies outside Ropeway and the libraries that it computes with."""
    return str(target).partition(".")[0] not in ("ropeway", "jax", "flax", "optax")


def targets_in(value: object) -> list[str]:
    """Returns every `_target_` in nested dicts and lists, whose keys may be dotted."""
    if isinstance(value, list | tuple):
        return [target for item in value for target in targets_in(item)]
    if not isinstance(value, dict):
        return []
    own = [x for key, x in value.items() if str(key).rpartition(".")[2] == "_target_"]
    return own + targets_in(list(value.values()))
