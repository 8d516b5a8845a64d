"""Writes a language model as a folder that Hugging Face `transformers` loads."""

from pathlib import Path

import jax

from ropeway.pipelines import array_files, hub
from ropeway.pipelines.data.fields.tokenizer import Tokenizer
from ropeway.pipelines.data.readers.texts import tokenizer_files
from ropeway.pipelines.trained.pretrained import CONFIG_FILE, HUB_FILE
from ropeway.pipelines.trained.torch_layout import to_torch
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.state import Arrays


def can_write(network: Network) -> bool:
    """Returns whether the model can describe itself to transformers."""
    return hasattr(network.structure, "transformers_config")


def write(folder: Path, network: Network, arrays: Arrays, tokenizer: Tokenizer | None) -> None:
    """Writes the config, the weights in the type of the largest, and the tokenizer."""
    folder.mkdir(parents=True, exist_ok=True)
    dtype = max(arrays.values(), key=lambda x: x.size).dtype
    config = network.structure.transformers_config() | {"torch_dtype": dtype.name}
    if tokenizer:
        config |= tokenizer_files.token_ids(tokenizer)
        tokenizer_files.write(folder, tokenizer)
    hub.write_json(folder / CONFIG_FILE, config)
    stored = to_torch(arrays, network)
    shapes = {name: jax.ShapeDtypeStruct(x.shape, dtype) for name, x in stored.items()}
    with (folder / HUB_FILE).open("wb") as stream:
        array_files.write(stream, shapes, stored.values(), {"format": "pt"})
