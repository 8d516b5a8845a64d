"""Writes a model of text as a folder that Hugging Face `transformers` loads."""

from pathlib import Path
from typing import Any

import jax

from ropeway.models.families import ENCODERS
from ropeway.models.families.family import SENTENCE_KEY
from ropeway.models.protocols import WritesConfig
from ropeway.pipelines.data.readers.texts import tokenizer_files
from ropeway.pipelines.system import array_files, hub
from ropeway.pipelines.tasks.multilabel import Multilabel
from ropeway.pipelines.tasks.regression import Regression
from ropeway.pipelines.trained import sentence_files
from ropeway.pipelines.trained.blueprint import Blueprint
from ropeway.pipelines.trained.pretrained import CONFIG_FILE, HUB_FILE
from ropeway.pipelines.trained.torch_layout import to_torch
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.state import Arrays

_HEAD_FILE = "head.safetensors"


def can_write(network: Network) -> bool:
    """Returns whether the model can describe itself to transformers."""
    model = network.structure
    return isinstance(model, WritesConfig) and model.transformers_config() is not None


def write(folder: Path, network: Network, arrays: Arrays, blueprint: Blueprint) -> None:
    """Writes the config, the weights in the type of the largest, and the tokenizer."""
    folder.mkdir(parents=True, exist_ok=True)
    dtype = max(arrays.values(), key=lambda x: x.size).dtype
    config = network.structure.transformers_config() | {"torch_dtype": dtype.name}
    files = {HUB_FILE: to_torch(arrays, network)}
    if language := blueprint.schema.language:
        config |= tokenizer_files.token_ids(language.tokenizer)
        tokenizer_files.write_for_generating(folder, language.tokenizer)
    elif blueprint.schema.text:
        files = _as_classifier(folder, config, files[HUB_FILE], blueprint)
    hub.write_json(folder / CONFIG_FILE, config)
    for file, stored in files.items():
        shapes = {name: jax.ShapeDtypeStruct(x.shape, dtype) for name, x in stored.items()}
        with (folder / file).open("wb") as stream:
            array_files.write(stream, shapes, stored.values(), {"format": "pt"})


def _as_classifier(
    folder: Path, config: dict[str, Any], stored: Arrays, blueprint: Blueprint
) -> dict[str, Arrays]:
    """Writes an encoder's other files, completes its config, and returns its arrays by file."""
    text, task = blueprint.schema.text, blueprint.make_task()
    family = ENCODERS[config["model_type"]]
    assert text and text.tokenizer and text.length
    segments = ["token_type_ids"] if config.get("type_vocab_size", 0) > 1 else []
    inputs = ["input_ids", *segments, "attention_mask"]
    tokenizer_files.write(
        folder, text.tokenizer, model_max_length=text.length, model_input_names=inputs
    )
    names = next(iter(task.served_columns().values()), range(blueprint.output_size))
    config["id2label"] = {str(index): str(name) for index, name in enumerate(names)}
    weight, bias = (f"{family.classifier[1]}.{leaf}" for leaf in ("weight", "bias"))
    if isinstance(task, Regression):  # so that it predicts in the labels' own units
        config["problem_type"] = "regression"
        stored[weight] = stored[weight] * task.std[:, None]
        stored[bias] = stored[bias] * task.std + task.mean
    elif isinstance(task, Multilabel):
        config["problem_type"] = "multi_label_classification"
    if not (sentence := config.pop(SENTENCE_KEY, None)):
        return {HUB_FILE: stored}
    sentence_files.write(folder, family.setting(config, "width"), text.length, **sentence)
    head = {
        f"{ours}{leaf}": stored.pop(f"{theirs}.{leaf}")
        for ours, theirs in zip(("hidden.", ""), family.classifier, strict=True)
        for leaf in ("weight", "bias")
        if f"{theirs}.{leaf}" in stored
    }
    body = {name.removeprefix(f"{family.prefix}."): x for name, x in stored.items()}
    return {HUB_FILE: body, _HEAD_FILE: head}
