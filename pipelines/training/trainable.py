"""Which parameters learn, how fast, and which of them decay."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from ropeway.errors import UserError
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.state import Arrays, Weights

_NORMS = "*.norm"
_BIAS_OR_SCALE = re.compile(r"(?i)(.*_)?(bias(es)?|scales?|gains?|gamma|beta)(_.*|\d*)|b(\d*|_.*)")


@dataclass(frozen=True, eq=False)
class Trainable:
    """By default every parameter learns, at the whole learning rate."""

    frozen: frozenset[str] = frozenset()  # parameters and statistics
    shares: Mapping[str, float] = field(default_factory=dict)  # of the learning rate, if not 1

    @classmethod
    def matching(
        cls,
        shapes: Weights,
        freeze: Sequence[str],
        lr_scale: Mapping[str, float],
        base: Collection[str] = (),
    ) -> "Trainable":
        """From patterns of layers. Of two that fit a parameter, the longer gives its share.

        `base` names the arrays under any adapters, which are frozen too.
        """
        names = list(shapes.arrays)
        if not shapes.statistics and not any(".norm." in name for name in names):
            freeze = [x for x in freeze if x != _NORMS]  # a model without any has none to freeze
        frozen = {name for pattern in freeze for name in matching_names(pattern, names, "freeze")}
        frozen |= {*base}
        if shapes.params.keys() <= frozen:
            raise UserError("model.freeze leaves no parameter to train. Freeze less.")
        shares: dict[str, float] = {}
        for pattern in sorted(lr_scale, key=len):
            shares |= dict.fromkeys(matching_names(pattern, names, "lr_scale"), lr_scale[pattern])
        return cls(frozenset(frozen), shares)

    def of(self, params: Arrays) -> Arrays:
        """The parameters that learn."""
        return {name: x for name, x in params.items() if name not in self.frozen}

    def scaled(self, updates: Arrays) -> Arrays:
        return {k: x * self.shares[k] if k in self.shares else x for k, x in updates.items()}


def kernels(network: Network) -> set[str]:
    """The parameters that decay: matrices that are neither biases nor a normalisation's scales.

    Rank alone cannot tell, since attention has a bias for each head, and `nnx.scan` stacks layers.
    """

    def is_kernel(name: str) -> bool:
        layer, _, leaf = name.rpartition(".")
        is_in_norm = getattr(network.kinds.get(layer), "__name__", "").endswith("Norm")
        return leaf == "kernel" or not (is_in_norm or _BIAS_OR_SCALE.fullmatch(leaf))

    return {name for name, x in network.shapes.params.items() if x.ndim > 1 and is_kernel(name)}


def matching_names(pattern: str, names: list[str], key: str) -> list[str]:
    """Returns the arrays' names that a pattern fits. One that fits a layer fits all inside it."""
    if found := [x for x in names if fnmatchcase(x, pattern) or fnmatchcase(x, f"{pattern}.*")]:
        return found
    layers = dict.fromkeys(".".join(name.split(".")[:-1][:3]) for name in names)
    raise UserError(
        f"model.{key} has {pattern}, which fits no layer. The layers are {', '.join(layers)}."
    )
