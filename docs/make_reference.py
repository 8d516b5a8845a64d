"""Prints reference.md, from the schema and the YAML files' defaults and comments."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ropeway.conf.schema import Config

CONF = Path(__file__).resolve().parent.parent / "conf"
SCHEMA = Config.model_json_schema()
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_WORDS = {"array": "list", "object": "mapping", "string": "text", "boolean": "true or false"}


def settings(file: Path) -> Iterator[tuple[str, str, str]]:
    """Each key that has a value, with that and its comment."""
    path: list[str] = []
    for indent, key, value, comment in re.findall(
        r"(?m)^( *)(\w+):(.*?)(?:  # (.*))?$", file.read_text()
    ):
        path[len(indent) // 2 :] = [key]
        is_stage = path[0] == "stages" and file.parent.name == "pipeline"
        if value.strip() and not is_stage and (key != "_target_" or comment):
            yield ".".join(path), value.strip(), comment


def kind(key: str) -> str:
    node = SCHEMA
    for name in key.split("."):
        options = [_resolved(x) for x in node.get("anyOf", [node])]
        node = next((x["properties"][name] for x in options if name in x.get("properties", ())), {})
    return _described(node) if node else ""


def _resolved(node: dict[str, Any]) -> dict[str, Any]:
    return SCHEMA["$defs"][node["$ref"].rpartition("/")[2]] if "$ref" in node else node


def _described(node: dict[str, Any]) -> str:
    if "anyOf" in node:
        return " or ".join(map(_described, node["anyOf"]))
    if choices := node.get("enum") or ([node["const"]] if "const" in node else None):
        return ", ".join(choices)
    name = _resolved(node)["type"]
    return " ".join(
        [_WORDS.get(name, name), *(f"{sign} {node[x]}" for x, sign in _BOUNDS.items() if x in node)]
    )


def table(file: Path, prefix: str) -> Iterator[str]:
    if rows := list(settings(file)):
        yield "| Key | Default | Type | Meaning |\n|---|---|---|---|"
        for key, default, comment in rows:
            yield f"| `{prefix}{key}` | `{default}` | {kind(prefix + key)} | {comment} |"
        yield ""


def lines() -> Iterator[str]:
    yield "# Settings\n"
    yield "`make docs` writes this page from the YAML files. A key with no type here is"
    yield "checked against the type annotations of the function or class that `_target_` names."
    yield "A default of `???` means that you must set the key.\n"
    yield "## Shared by every option\n"
    yield from table(CONF / "config.yaml", "")
    for file in sorted(CONF.glob("*/*.yaml")):
        if (group := file.parent.name) != "experiment":
            text = file.read_text()
            yield f"## {group}={file.stem}\n"
            about = re.findall(r"(?m)^# (?!@package)(.*)", text)
            about += [
                f"Inherits the settings of `{group}={x}`."
                for x in re.findall(r"defaults:\n  - (?!override )(\w+)", text)
            ]
            if about:
                yield " ".join(about) + "\n"
            yield from table(file, "" if "# @package _global_" in text else f"{group}.")


if __name__ == "__main__":
    print("\n".join(lines()).rstrip())
