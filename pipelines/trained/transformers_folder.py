"""Writes a language model as a folder that Hugging Face `transformers` loads."""

from pathlib import Path

import safetensors.numpy

from ropeway.pipelines import hub
from ropeway.pipelines.data.fields.tokenizer import Tokenizer
from ropeway.pipelines.data.readers.texts import tokenizer_files
from ropeway.pipelines.trained.pretrained import CONFIG_FILE, HUB_FILE
from ropeway.pipelines.trained.torch_layout import to_torch
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.state import Weights


def can_write(network: Network) -> bool:
    """Returns whether the model can describe itself to transformers."""
    return hasattr(network.structure, "transformers_config")


def write(folder: Path, network: Network, weights: Weights, tokenizer: Tokenizer | None) -> None:
    """Writes the config, the weights in float32, and the tokenizer."""
    folder.mkdir(parents=True, exist_ok=True)
    config = network.structure.transformers_config() | {"torch_dtype": "float32"}
    if tokenizer:
        config |= tokenizer_files.token_ids(tokenizer)
        tokenizer_files.write(folder, tokenizer)
    hub.write_json(folder / CONFIG_FILE, config)
    content = safetensors.numpy.save(to_torch(weights.arrays, network), {"format": "pt"})
    (folder / HUB_FILE).write_bytes(content)
