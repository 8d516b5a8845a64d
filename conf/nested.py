"""Walking through settings that are plain nested dicts and lists."""

from typing import Any


def flattened(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns nested dicts as one with dotted keys: `{"a": {"b": 1}}` gives `{"a.b": 1}`."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def targets_in(value: Any) -> list[str]:
    """Returns every `_target_` in nested dicts and lists, whose keys may be dotted."""
    if isinstance(value, list | tuple):
        return [target for item in value for target in targets_in(item)]
    if not isinstance(value, dict):
        return []
    own = [x for key, x in value.items() if str(key).rpartition(".")[2] == "_target_"]
    return own + targets_in(list(value.values()))
