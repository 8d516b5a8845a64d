"""All that a model may offer beside its call. Each part is optional, and none is inherited."""

from collections.abc import Mapping
from typing import Any, Literal, Protocol, runtime_checkable

import jax
import numpy as np

Arrays = dict[str, np.ndarray]  # by name
Config = Mapping[str, Any]  # a published model's config.json
Settings = dict[str, Any]  # the arguments of a model's constructor

Flag = Literal[
    "ignores_padding",  # a text gives the same with less padding, so batches are trimmed
    "is_ensemble",  # its call takes `by_member=True`, so each member has its own loss
    "evaluates_when_frozen",  # of a part: once all its weights are frozen, it has no dropout
]


def says(module: object, flag: Flag) -> bool:
    """Returns whether a model, or a part of one, has set a flag."""
    return bool(getattr(module, flag, False))


@runtime_checkable
class KeepsCache(Protocol):
    """A language model that generates without reading the earlier tokens again."""

    def empty_cache(self, batch: int, capacity: int) -> Any:
        """Returns a tree of zeros with room for `capacity` positions."""

    def extend(self, tokens: jax.Array, start: jax.Array, cache: Any) -> tuple[jax.Array, Any]:
        """Reads tokens from the position `start` on. Returns the next logits and the new cache."""


@runtime_checkable
class NamedInTorch(Protocol):
    """A model whose layers have other names in PyTorch."""

    def torch_names(self) -> dict[str, str]:
        """Returns PyTorch's name for each layer or array whose name differs."""


@runtime_checkable
class Rearranged(Protocol):
    """A model whose published files do not hold one array for each of its own."""

    def torch_arrays(self, arrays: Mapping[str, np.ndarray]) -> Arrays:
        """Returns a file's arrays as PyTorch would hold those of the model's layers."""

    def stored_arrays(self, arrays: Mapping[str, np.ndarray]) -> Arrays:
        """Reverses `torch_arrays`."""


@runtime_checkable
class ReadsConfig(Protocol):
    """A model's class that takes its sizes from the pretrained weights."""

    @staticmethod
    def options_from(config: Config) -> Settings:
        """Returns the settings for a config.json. A `ValueError` names what is not implemented."""


@runtime_checkable
class WritesConfig(Protocol):
    """A model that can be exported as a folder for transformers."""

    def transformers_config(self) -> dict[str, Any] | None:
        """Returns its config.json, or None if transformers has no such model."""
