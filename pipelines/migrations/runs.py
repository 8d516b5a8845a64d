"""Upgrades a stored run's config, params and metrics."""

import copy
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ropeway.conf.credentials import each_text

CLASSIFICATION = "ropeway.pipelines.tasks.classification.Classification"
# Params that earlier runs lack. With these values they count as absent when runs are compared.
ADDED_PARAMS = {
    "train.log_grad_norm": "True",
    "train.allow_inexact": "False",
    **{f"debug.{mode}": "False" for mode in ("quick", "overfit", "nans")},
}
_TABLE = "ropeway.pipelines.data.readers.tabular.load"
_IMAGE_FOLDER = "ropeway.pipelines.data.readers.image_folder.load"
_REGRESSION = "ropeway.pipelines.tasks.regression.Regression"
_SCHEDULING = "ropeway.pipelines.scheduling"
_MOVED_TARGETS = {
    "ropeway.pipelines.sweeps.search.Grid": f"{_SCHEDULING}.search.grid.Grid",
    "ropeway.pipelines.sweeps.study.Study": f"{_SCHEDULING}.search.study.Study",
    "ropeway.pipelines.workers.local.LocalLauncher": f"{_SCHEDULING}.workers.local.LocalLauncher",
    "ropeway.pipelines.workers.ray.RayLauncher": f"{_SCHEDULING}.workers.ray.RayLauncher",
    "ropeway.pipelines.workers.slurm.SlurmLauncher": f"{_SCHEDULING}.workers.slurm.SlurmLauncher",
}
_MASKS = "ropeway.pipelines.data.readers.image_masks.load"
_TEXT = "ropeway.pipelines.data.readers.text.load"
# Fields that a text's rows could have, and that made no difference.
_UNREAD_FIELDS = [
    *("conversations", "conversation", "instruction", "question", "query", "output", "response"),
    *("answer", "system", "system_prompt", "history", "tools", "functions", "documents"),
    *("chat_template_kwargs", "label", "kto_tag", "weight", "image", "images", "audio", "audios"),
    *("video", "videos", "input", "context"),
]
_EARLIER_READING: dict[str, dict[str, object]] = {
    _TABLE: {"simple_columns": True, "bit_depth": None},
    _MASKS: {"score_resized": True, "bit_depth": 16},
    _IMAGE_FOLDER: {"bit_depth": 16},
}
_EARLIER_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"]
# What the first release did otherwise. The second listed those that a run kept under `legacy`.
_OLD_BEHAVIOURS = (
    "one_mean",
    "counters_as_inputs",
    "scale_each_image",
    "decay_by_rank",
    "training_iterate",
    "shared_randomness",
)


def config(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a stored config in today's form.

    The way in which a run read its data becomes settings of its dataset, as its weights depend on
    that. `corrections` names the old behaviours that are not kept.
    """
    behaviours = _behaviours(stored)
    upgraded = each_text(lambda text: _MOVED_TARGETS.get(text, text), copy.deepcopy(dict(stored)))
    upgraded.pop("legacy", None)
    upgraded.setdefault("task", {"_target_": CLASSIFICATION})
    upgraded["device"].setdefault("native", False)
    upgraded["train"].setdefault("min_steps", None)
    upgraded["train"].setdefault("allow_inexact", True)
    upgraded["train"].setdefault("remeasure", bool(stored["model"]["pretrained"]))
    # Such a run cut its splits without asking what its pretrained weights had seen.
    upgraded["tracking"].setdefault("trust", ["data"] if stored["model"]["pretrained"] else [])
    dataset = upgraded["dataset"]
    if "one_mean" in behaviours and not dataset.get("input_kind"):
        dataset["input_kind"] = "image"
    if "infer_splits" not in dataset:
        if upgraded["task"]["_target_"] == _REGRESSION:  # also with several labels
            upgraded["train"]["monitor"] = upgraded["train"]["monitor"] or "rmse"
        dataset |= {"infer_splits": False} | _EARLIER_READING.get(dataset["_target_"], {})
        if dataset["_target_"] in (_TABLE, _IMAGE_FOLDER):
            dataset["encoding"] = dataset.get("encoding") or _EARLIER_ENCODINGS
    if dataset["_target_"] == _TABLE:
        dataset.setdefault("keep_row_numbers", "counters_as_inputs" in behaviours)
        unset = dict.fromkeys(("text_columns", "image_columns", "channels", "weight_column"))
        dataset |= unset | {"fit": "pad"} | dataset
    if dataset["_target_"] == _TEXT and "max_context" not in dataset:
        dataset |= {"max_context": 1024, "ignore_columns": _UNREAD_FIELDS, "date": None}
    if lora := upgraded["model"].get("lora"):
        earlier = {"tokens": [], "base_dtype": "float32"}
        lora |= (earlier if lora["rank"] else dict.fromkeys(earlier)) | lora
    if dataset["_target_"] == _IMAGE_FOLDER:
        dataset.setdefault("scale_each_image", "scale_each_image" in behaviours)
    return upgraded


def corrections(stored: Mapping[str, Any]) -> list[str]:
    """Returns a phrase for each corrected behaviour that may change how a stored run trains."""
    behaviours, optimizer = _behaviours(stored), stored["optimizer"]
    has_own_model = not stored["model"]["_target_"].startswith("ropeway.")
    is_divided = stored["parallel"]["devices"] != 1 or stored["train"]["accumulate"] > 1
    found = []
    if "decay_by_rank" in behaviours and optimizer["weight_decay"] and has_own_model:
        found.append("weight decay spares biases and norms' scales that have several axes")
    is_own = not optimizer["_target_"].startswith(("optax.", "ropeway."))
    if "training_iterate" in behaviours and (is_own or "schedule_free" in optimizer["_target_"]):
        found.append("a schedule-free optimizer's averaged weights are validated and kept")
    if "shared_randomness" in behaviours and is_divided and has_own_model:
        found.append("each device and microbatch draws its own random numbers")
    return found


def project_folder(stored: Mapping[str, Any]) -> Path:
    """Returns the folder that a run was started from, by its config, if no tag names that folder.

    Earlier releases set no such tag, and kept their runs' folders directly below it by default.
    """
    return Path(stored["tracking"]["dir"]).parent


def module_tags(tags: Mapping[str, str], text_of: Callable[[str], str]) -> Mapping[str, str]:
    """Returns a run's tags with one for each of the user's modules. `text_of` reads an artifact.

    The first release listed the modules only in an artifact.
    """
    if "code.ropeway" in tags or "code.sha256" not in tags:
        return tags
    entries = json.loads(text_of("environment/code.json"))
    return {f"module.{k}": x for k, x in entries.items() if not k.startswith("ropeway.")}


def params(stored: Mapping[str, str]) -> dict[str, str]:
    """Returns a run's params under today's names."""
    upgraded = {key: _MOVED_TARGETS.get(x, x) for key, x in stored.items() if key != "legacy"}
    if upgraded.get("dataset") == "csv" and upgraded.get("dataset._target_") == _TABLE:
        upgraded["dataset"] = "table"
    if "model._target_" in upgraded and "task._target_" not in upgraded:
        upgraded |= {"task": "classification", "task._target_": CLASSIFICATION}
    return upgraded


def metrics(stored: Mapping[str, float]) -> dict[str, float]:
    """Returns a run's last metrics under today's names."""
    return {
        key.replace("/images_per_second", "/examples_per_second"): x for key, x in stored.items()
    }


def _behaviours(stored: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(stored.get("legacy", ())) if "task" in stored else _OLD_BEHAVIOURS
