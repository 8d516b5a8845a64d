"""Which parameters are trained, at what learning rate, and which of them get weight decay."""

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
    """The frozen arrays and the learning-rate factors. By default, every parameter is trained."""

    frozen: frozenset[str] = frozenset()  # the names of frozen parameters and statistics
    lr_factors: Mapping[str, float] = field(default_factory=dict)  # by parameter; 1 if absent
    idle: frozenset[str] = frozenset()  # parameters that another of a task's turns trains

    @classmethod
    def matching(
        cls,
        shapes: Weights,
        freeze: Sequence[str],
        lr_scale: Mapping[str, float],
        base: Collection[str] = (),
        groups: Mapping[str, list[str]] | None = None,
    ) -> "Trainable":
        """Builds a `Trainable` from glob patterns of layers.

        If two patterns of `lr_scale` match a parameter, the longer pattern wins. `base` names the
        base model's arrays when adapters are trained, and those are frozen too. `groups` has the
        names for patterns that stand for other layers than they spell.
        """
        names = list(shapes.arrays)

        def matches(pattern: str, key: str) -> list[str]:
            return (
                groups[pattern]
                if groups and pattern in groups
                else matching_names(pattern, names, key)
            )

        if not shapes.statistics and not any(".norm." in name for name in names):
            freeze = [x for x in freeze if x != _NORMS]  # the model has no norm layers to freeze
        frozen = {name for pattern in freeze for name in matches(pattern, "model.freeze")}
        frozen |= {*base}
        if shapes.params.keys() <= frozen:
            raise UserError("model.freeze leaves no parameter to train. Freeze less.")
        lr_factors: dict[str, float] = {}
        for pattern in sorted(lr_scale, key=len):
            lr_factors |= dict.fromkeys(matches(pattern, "model.lr_scale"), lr_scale[pattern])
        return cls(frozenset(frozen), lr_factors)

    def select(self, arrays: Arrays) -> Arrays:
        """Returns the arrays that are neither frozen nor idle."""
        return {k: x for k, x in arrays.items() if k not in self.frozen and k not in self.idle}

    def scaled(self, updates: Arrays) -> Arrays:
        """Multiplies each parameter's update by its learning-rate factor."""
        factors = self.lr_factors
        return {name: x * factors[name] if name in factors else x for name, x in updates.items()}


def decayed_names(network: Network) -> set[str]:
    """Returns the names of the parameters that get weight decay.

    They are the matrices that are neither biases nor a normalisation's scales. Rank alone cannot
    tell, since attention has a bias for each head, and `nnx.scan` stacks layers.
    """

    def is_kernel(name: str) -> bool:
        layer, _, leaf = name.rpartition(".")
        is_in_norm = getattr(network.kinds.get(layer), "__name__", "").endswith("Norm")
        return leaf == "kernel" or not (is_in_norm or _BIAS_OR_SCALE.fullmatch(leaf))

    return {name for name, x in network.shapes.params.items() if x.ndim > 1 and is_kernel(name)}


def matching_names(pattern: str, names: list[str], key: str) -> list[str]:
    """Returns the names that a pattern matches. A match of a layer includes all of its arrays.

    If there are none, it raises a `UserError` about the setting `key`.
    """
    if found := [x for x in names if fnmatchcase(x, pattern) or fnmatchcase(x, f"{pattern}.*")]:
        return found
    layers = dict.fromkeys(".".join(name.split(".")[:-1][:3]) for name in names)
    raise UserError(
        f"{key} has {pattern}, which fits no layer. The layers are {', '.join(layers)}."
    )
