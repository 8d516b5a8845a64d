"""Telling a path from a name on the hub or of a run, and making the paths in settings absolute.

A stored config must mean the same files when it is read from another folder.
"""

import os
from pathlib import Path
from typing import Literal

SourceKind = Literal["file", "hub", "run"]
_WEIGHT_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".pkl")


def absolute(path: str | Path) -> Path:
    """Returns a path without `~`, relative parts or links."""
    return Path(path).expanduser().resolve()


def anchored_dataset(settings: object) -> object:
    """Returns a dataset's settings, with its `path` absolute, and its `tokenizer` if it is one."""
    if not isinstance(settings, dict):
        return settings
    paths = {}
    if settings.get("path") is not None:
        paths["path"] = str(absolute(str(settings["path"])))
    if _names_a_file(settings.get("tokenizer"), "tokenizer.json"):
        paths["tokenizer"] = _anchored(settings["tokenizer"])
    return settings | paths


def anchored_weights(source: str) -> str:
    """Returns a name of weights, as an absolute path if it names a file or a folder."""
    has_suffix = source.lower().endswith(_WEIGHT_SUFFIXES)
    if has_suffix or _names_a_file(source, "model.safetensors", "config.json"):
        return _anchored(source)
    return source


def checked_pretrained(value: bool | str | None) -> bool | str | None:
    """Returns `model.pretrained`, whose true or false the command line has quoted as a path."""
    if not isinstance(value, str):
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    return anchored_weights(value)


def kind_of_source(source: str) -> SourceKind:
    """Returns what a checked name of weights, as in `model.pretrained`, stands for."""
    return "file" if source.startswith("/") else "hub" if "/" in source else "run"


def _names_a_file(value: object, *marks: str) -> bool:
    """Tells a path from a name on the hub, by its form or because it holds a file in `marks`."""
    if not isinstance(value, str):
        return False
    has_mark = value.endswith(".json") or any(Path(value, mark).exists() for mark in marks)
    return has_mark or value.startswith(("/", "~", "."))


def _anchored(path: str) -> str:
    # Links are not followed, because the hub's cache keeps a model's other files beside the link.
    return os.path.abspath(Path(path).expanduser())  # noqa: PTH100
