"""What Ropeway knows of one kind of published model."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np

from ropeway.errors import UserError, suggest
from ropeway.models.protocols import Arrays, Config, Settings

Keys = dict[str, tuple[str, object]]  # for each setting: its key in config.json, and its default
Supported = dict[str, Sequence[object]]  # for each key: the values that are implemented beside null

SENTENCE_KEY = "sentence_transformers"  # under which a config has what that library's files add
_OLD_LEAVES = {"gamma": "weight", "beta": "bias"}  # of layer norm, as TensorFlow named them


class Family:
    """How a kind of model is built, and how transformers writes its config.json and its arrays.

    A key of a config.json that is in neither `keys` nor `fixed` must be harmless: transformers
    computes nothing from it, or only dropout, for which there is `model.dropout`.
    """

    name: ClassVar[str]  # the `model_type`
    architecture: ClassVar[str]  # the class in transformers, or the start of its classes' names

    keys: ClassVar[Keys]  # the keys that become the model's settings
    fixed: ClassVar[Supported] = {"auto_map": (), "quantization_config": ()}  # others that matter

    # The names in transformers of its layers, of its list of blocks, and of a block's layers.
    names: ClassVar[Mapping[str, str]]
    blocks: ClassVar[str]
    block_names: ClassVar[Mapping[str, str]]

    @classmethod
    def keys_with(cls, **defaults: object) -> Keys:
        """Returns this family's keys with other defaults for some settings."""
        return cls.keys | {name: (cls.keys[name][0], x) for name, x in defaults.items()}

    def setting(self, config: Config, name: str) -> Any:
        """Returns one setting as a config.json states it, or else its default."""
        key, default = self.keys[name]
        return config.get(key, default)

    def settings(self, config: Config) -> Settings:
        """Returns the settings for a config.json. A `ValueError` names what is not implemented."""
        require(config, {"architectures": [[self.architecture]], **self.fixed})
        return {name: self.setting(config, name) for name in self.keys} | {"family": self.name}

    def config(self, settings: Settings) -> dict[str, Any]:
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
    """A family of `model=gpt`, whose attributes say which layers it has."""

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


class Encoder(Family):
    """A family of `model=bert`, of which only the body is loaded."""

    prefix: ClassVar[str]  # of the body's arrays, in a model that has a head
    classifier: ClassVar[tuple[str, str]]  # the names of its classifier's hidden and last layers
    pooler: ClassVar[Literal["tanh", "relu"]] = "tanh"  # the activation between those
    counts_from_padding: ClassVar = False  # whether its positions begin after the padding's id

    def settings(self, config: Config) -> Settings:
        # Whatever head it was published with is left behind.
        settings = super().settings({**config, "architectures": None})
        sentence = config.get(SENTENCE_KEY, {})
        if unknown := sentence.get("unknown"):
            raise ValueError(f"a sentence-transformers module beside it ({unknown})")
        return settings | {name: sentence.get(name) for name in ("pooling", "normalize")}

    def first_position(self, padding_id: int) -> int:
        """Returns the row of the position embedding that a text's first token has."""
        return padding_id + 1 if self.counts_from_padding else 0

    def longest(self, config: Config) -> int:
        """Returns the most tokens that the model was made to read."""
        first = self.first_position(config.get("pad_token_id", 1))
        positions = self.setting(config, "positions") - first
        return min(positions, config.get(SENTENCE_KEY, {}).get("length") or positions)

    def unpacked(self, arrays: Mapping[str, np.ndarray]) -> Arrays:
        found = {}
        for name, x in arrays.items():
            layer, _, leaf = name.removeprefix(f"{self.prefix}.").rpartition(".")
            if layer.startswith((*self.names.values(), self.blocks)):
                found[f"{self.prefix}.{layer}.{_OLD_LEAVES.get(leaf, leaf)}"] = x
        return found


@dataclass(frozen=True)
class Fused:
    """A published layer that stacks the outputs of several of ours. Each name has its two dots."""

    whole: str
    parts: tuple[str, ...]

    def split(self, arrays: Mapping[str, np.ndarray]) -> Arrays:
        """Returns the arrays with each of the whole layer's cut into its parts."""
        found: Arrays = {}
        for name, x in arrays.items():
            if self.whole in name:
                pieces = zip(self.parts, np.array_split(x, len(self.parts)), strict=True)
                found |= {name.replace(self.whole, part): piece for part, piece in pieces}
            else:
                found[name] = x
        return found

    def joined(self, arrays: Mapping[str, np.ndarray]) -> Arrays:
        """Reverses `split`."""
        found = dict(arrays)
        for whole, parts in self.groups(arrays).items():
            found[whole] = np.concatenate([found.pop(part) for part in parts])
        return found

    def groups(self, names: Iterable[str]) -> dict[str, list[str]]:
        """Returns the names of the parts, by the name of the whole that they make."""
        first = self.parts[0]
        return {
            name.replace(first, self.whole): [name.replace(first, part) for part in self.parts]
            for name in names
            if first in name
        }


Kind = TypeVar("Kind", bound=Family)


def family_named(name: str, families: Mapping[str, Kind]) -> Kind:
    """Returns the family that `model.family` names."""
    if name not in families:
        raise UserError(f"model.family={name} is unknown. {suggest(name, families)}")
    return families[name]


def family_of(config: Config, families: Mapping[str, Kind]) -> Kind:
    """Returns the family of a config.json. A `ValueError` says that it is none of these."""
    name = config.get("model_type") or config.get("architecture") or ""
    require({"model_type": name}, {"model_type": [*families]})
    return families[name]


def require(config: Config, supported: Supported, prefix: str = "") -> None:
    """Raises a `ValueError` that names each unsupported value, and lists the supported ones."""
    faults = []
    for key, values in supported.items():
        if config.get(key) is not None and config[key] not in values:
            listed = ", ".join(map(json.dumps, values or [None]))
            faults.append(f"{prefix}{key}={json.dumps(config[key])[:80]} (supported: {listed})")
    if faults:
        raise ValueError(" and ".join(faults))
