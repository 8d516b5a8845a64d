"""Upgrades a weights file's header, and the answer of a served model's program."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from ropeway.pipelines.migrations.runs import CLASSIFICATION

_DATA_TAG = "data.part."
Json = dict[str, Any]
_OF_EVERY_COLUMN = ("name", "fill", "has_indicator")
_BY_KIND = {"category": ("categories", "na_is_value"), "date": ("day_first", "span")}
_OF_THE_LAYOUT = (
    *("has_header", "width", "label_positions", "id_columns", "missing_values"),
    "has_decimal_commas",
)
_OF_THE_PREPROCESSING = ("stored_shape", "input_shape", "max_value", "mean", "std", "kind", "dtype")


def header(stored: Json, tags: Mapping[str, str]) -> Json:
    """Returns a weights file's header in format 5. `tags` are those of its run, if it has one.

    Earlier formats have no probe and no hashes of examples. Their run's tags say only whether some
    data is the very data that they were trained on.
    """
    if stored["format"] >= 5:
        return stored
    if stored["format"] == 1:  # every model classified one array
        is_flat = len(stored["preprocessing"]["stored_shape"]) == 1
        stored = stored | {
            "preprocessing": stored["preprocessing"] | {"kind": "features" if is_flat else "image"},
            "task": {"_target_": CLASSIFICATION},
            "output_size": len(stored["class_names"]),
        }

    kept = {k: stored[k] for k in ("model", "task", "output_size", "facts", "lora") if k in stored}
    parts = {k.removeprefix(_DATA_TAG): x for k, x in tags.items() if k.startswith(_DATA_TAG)}
    return {
        "format": 5,
        "blueprint": kept | {"schema": _schema(stored)},
        "probe": None,
        "data": hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest(),
        "sha256": {"base.safetensors": stored["base"]} if stored.get("lora") else {},
    }


def served_answer(answer: object) -> Json:
    """Returns what a served model's program gave as predictions by name."""
    return answer if isinstance(answer, dict) else {"probabilities": answer}  # as in format 1


def _schema(header: Json) -> Json:
    """Returns the schema of a weights file's header in format 1 to 4, as it is stored today."""
    stored, table = header["preprocessing"], header.get("table")
    is_lone = isinstance(stored.get("stored_shape"), list)
    arrays = {"inputs": stored} if is_lone else stored
    found = {"type": "schema", "label": _label(header), "headings": stored.get("columns", [])}
    found |= {} if is_lone else {"headings": []}
    if tokenizer := header.get("tokenizer"):
        text = {"type": "window", "tokenizer": {"type": "tokenizer"} | tokenizer}
        label = {"type": "tokens", "vocabulary": header["output_size"]}
        return found | {"inputs": [text | {"length": stored["stored_shape"][0]}], "label": label}
    if not table:
        return found | {
            "inputs": list(map(_array, arrays, arrays.values())),
            "is_dict": not is_lone,
        }
    features, columns = arrays.get("inputs") or arrays.get("features"), table["columns"]
    row: Json = {"type": "row", "columns": list(map(_column, columns))}
    row["preprocessing"] = features and _taken("preprocessing", features, _OF_THE_PREPROCESSING)
    layout = _taken("layout", table, _OF_THE_LAYOUT)
    layout |= {"names": [x["name"] for x in columns], "positions": [x["position"] for x in columns]}
    return found | {"inputs": [row], "layout": layout}


def _taken(kind: str, stored: Json, names: tuple[str, ...]) -> Json:
    return {"type": kind} | {name: stored[name] for name in names if name in stored}


def _array(name: str, stored: Json) -> Json:
    field = {"name": name, "preprocessing": _taken("preprocessing", stored, _OF_THE_PREPROCESSING)}
    may_be_pixels = stored["kind"] != "features" or stored["max_value"] == 255
    if stored["stored_shape"][2:] in ([1], [3]) and may_be_pixels:
        return field | {"type": "image", "resizing": stored["fit"], "levels": stored.get("levels")}
    return field | {"type": "array"}


def _column(stored: Json) -> Json:
    column = _taken(stored["kind"], stored, _OF_EVERY_COLUMN + _BY_KIND.get(stored["kind"], ()))
    if stored["kind"] == "category":
        column["one_hot_limit"] = 0 if stored["is_embedded"] else len(stored["categories"])
    return column


def _label(header: Json) -> Json:
    facts, classes = header.get("facts", {}), {"class_names": header["class_names"]}
    if facts.keys() >= {"size", "palette", "fit"}:  # as segmentation measured them
        return _taken("mask", facts, ("size", "palette")) | classes | {"resizing": facts["fit"]}
    if header["class_names"]:
        return {"type": "classes"} | classes
    return {"type": "amounts", "names": header.get("label_names", [])}
