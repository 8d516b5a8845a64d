"""The tags that a user gives to runs, kept apart from those that Ropeway sets."""

import re
from typing import Any

NOTE_TAG = "mlflow.note.content"
# All of Ropeway's and MLflow's other tags have a dot in their names.
_TAKEN = (
    "artifacts",
    "diverged_at",
    "error",
    "host",
    "overrides",
    "pruned_at",
    "reproduces",
    "resumable",
    "reusable",
    "stopped_early_at",
)


def is_users_tag(name: str) -> bool:
    """Returns whether a tag's name is one that Ropeway leaves to the user."""
    return bool(re.fullmatch(r"[\w -]{1,200}", name)) and name not in _TAKEN


def checked_tags(given: Any) -> dict[str, str]:
    """Returns tags as text by name. In a list of names, each has the value `true`."""
    if not isinstance(given, dict):
        given = dict.fromkeys(given if isinstance(given, list | tuple) else [given], True)
    tags = {}
    for name, value in given.items():
        if isinstance(value, dict) or not is_users_tag(str(name)):
            raise ValueError(
                f"has {name}, which has a dot or another sign, or is a tag of Ropeway's own. "
                "Choose another name, of letters, digits, _ and -"
            )
        if name is not None and value is not None:
            tags[str(name)] = str(value).lower() if isinstance(value, bool) else str(value)
    return tags
