"""What Ropeway knows of one kind of published model."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

Arrays = dict[str, np.ndarray]
Config = Mapping[str, Any]


class Family:
    """How a kind of model is built, and how transformers writes its config.json and its arrays.

    A key of a config.json that is named nowhere here is harmless: transformers computes nothing
    from it, or only dropout, for which there is `model.dropout`.
    """

    name: ClassVar[str]  # the `model_type`
    architecture: ClassVar[str]  # the class in transformers, or the start of its classes' names

    # For each setting: its key in config.json, and transformers' default for that key.
    keys: ClassVar[Mapping[str, tuple[str, Any]]]
    # Keys that change the computation, with the values that the model implements beside null.
    fixed: ClassVar[Mapping[str, Sequence[Any]]] = {"auto_map": (), "quantization_config": ()}
    # The names in transformers of its layers, of its list of blocks, and of a block's layers.
    names: ClassVar[Mapping[str, str]]
    blocks: ClassVar[str]
    block_names: ClassVar[Mapping[str, str]]

    def settings(self, config: Config) -> dict[str, Any]:
        """Returns the model's settings for a config.json.

        A `ValueError` names what is not implemented.
        """
        require(config, {"architectures": [[self.architecture]], **self.fixed})
        settings = {name: config.get(key, default) for name, (key, default) in self.keys.items()}
        return settings | {"family": self.name}

    def config(self, settings: Config) -> dict[str, Any]:
        """Returns the config.json for the model's settings."""
        own = {key: settings[name] for name, (key, _) in self.keys.items()}
        return {"model_type": self.name, "architectures": [self.architecture]} | own

    def layer_names(self, blocks: int) -> dict[str, str]:
        """Returns the name in transformers of each of the model's layers."""
        return dict(self.names) | {
            f"blocks.{index}.{ours}": f"{self.blocks}.{index}.{theirs}"
            for index in range(blocks)
            for ours, theirs in self.block_names.items()
        }

    def unpacked(self, arrays: Mapping[str, np.ndarray]) -> Arrays:
        """Returns a file's arrays as PyTorch would hold those of the model's layers."""
        return dict(arrays)


class Decoder(Family):
    """A family of `Gpt`, whose attributes say which layers it has."""

    rotates: ClassVar = True  # or else the positions are learnt
    centres: ClassVar = False  # layer norm, in place of RMS norm
    gates: ClassVar = True  # SwiGLU, or else GELU with biases
    input_bias: ClassVar = False  # on attention's query, key and value
    output_bias: ClassVar = False
    head_norms: ClassVar = False  # on each head's query and key
    stores_kernels: ClassVar = False  # its blocks' projections are [inputs, outputs], as Flax's

    def fused_layers(self, layers: Iterable[str]) -> dict[str, list[str]]:
        """Returns each layer of transformers that does the work of several of these."""
        return {}

    def packed(self, arrays: Mapping[str, np.ndarray]) -> Arrays:
        """Reverses `unpacked`."""
        return dict(arrays)


def require(config: Config, supported: Mapping[str, Sequence[Any]], prefix: str = "") -> None:
    """Raises a `ValueError` that names each unsupported value, and lists the supported ones."""
    if faults := [
        f"{prefix}{key}={json.dumps(config[key])[:80]} (supported: "
        f"{', '.join(map(json.dumps, values or [None]))})"
        for key, values in supported.items()
        if config.get(key) is not None and config[key] not in values
    ]:
        raise ValueError(" and ".join(faults))
