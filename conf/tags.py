"""The tags that a user gives to runs, kept apart from those that Ropeway sets."""

import re

NOTE_TAG = "mlflow.note.content"
# All of Ropeway's and MLflow's other tags have a dot in their names.
_RESERVED = (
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
    return bool(re.fullmatch(r"[\w -]{1,200}", name)) and name not in _RESERVED


def by_name(tags: object) -> dict[object, object]:
    """Returns tags as a dict. A bare name, or each name in a list, gets the value `true`."""
    if tags is None or isinstance(tags, dict):
        return tags or {}
    return dict.fromkeys(map(str, tags if isinstance(tags, list | tuple) else [tags]), True)


def checked_tags(given: object) -> dict[str, str]:
    """Returns tags as text by name, without those that are null."""
    tags = {}
    for name, value in by_name(given).items():
        if isinstance(value, dict) or not is_users_tag(str(name)):
            raise ValueError(
                f"has {name}, which has a dot or another sign, or is a tag of Ropeway's own. "
                "Choose another name, of letters, digits, _ and -"
            )
        if value is not None:
            tags[str(name)] = str(value).lower() if isinstance(value, bool) else str(value)
    return tags
