"""Upgrades a weights file's header, and the answer of a served model's program."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from ropeway.pipelines.migrations.runs import CLASSIFICATION
from ropeway.pipelines.migrations.schemas import schema

_DATA_TAG = "data.part."


def header(stored: dict[str, Any], tags: Mapping[str, str]) -> dict[str, Any]:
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
        "blueprint": kept | {"schema": schema(stored)},
        "probe": None,
        "data": hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest(),
        "sha256": {"base.safetensors": stored["base"]} if stored.get("lora") else {},
    }


def served_answer(answer: Any) -> dict[str, Any]:
    """Returns what a served model's program gave as predictions by name."""
    return answer if isinstance(answer, dict) else {"probabilities": answer}  # as in format 1
