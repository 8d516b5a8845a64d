"""A trained model as one value, which every stage and the Python API use."""

from dataclasses import dataclass, replace
from functools import cached_property

import jax

from ropeway.errors import UserError, shape_text
from ropeway.pipelines.data.seen import Seen
from ropeway.pipelines.system.array_files import IN_MEMORY, Staging
from ropeway.pipelines.trained import adapters
from ropeway.pipelines.trained.base import Base, sha256
from ropeway.pipelines.trained.blueprint import Blueprint
from ropeway.pipelines.trained.probe import Probe
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.state import Arrays, Weights
from ropeway.ranges import Precision


@dataclass(frozen=True, eq=False)
class Trained:
    """A model's blueprint and weights, with the evidence of what they compute and have seen.

    Attributes:
        blueprint: The model's settings, its task and the schema of its data.
        arrays: The parameters and statistics, by their paths in the model.
        origin: The run, file or published name that it comes from, for messages.
        base_names: The frozen arrays under any adapters.
        probe: What it computed when it was saved, if that is known.
        seen: The examples that it was trained and scored on, if anything is known of them.
        has_head: False for a published encoder, whose head is zeros and which can only embed.
    """

    blueprint: Blueprint
    arrays: Arrays
    origin: str
    base_names: frozenset[str] = frozenset()
    probe: Probe | None = None
    seen: Seen | None = None
    has_head: bool = True

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.arrays.values())

    @cached_property
    def sha256(self) -> str:
        """The hash of all its arrays, which is a run's tag `weights.sha256`."""
        return sha256(Weights(self.arrays, {}))

    @cached_property
    def base(self) -> Base:
        return Base.among(Weights(self.arrays, {}), self.base_names)

    def built(self, precision: Precision) -> tuple[Network, Weights]:
        """Returns the network, and the weights to call it with."""
        network = self.blueprint.make_network(precision)
        return network, self.weights(network)

    def weights(self, network: Network) -> Weights:
        """Returns the arrays as a network's weights, and refuses them if they do not fit."""
        verdict = f"The weights no longer fit {self.blueprint.model.target}"
        wanted = network.shapes.arrays
        require_fit(self.arrays, wanted, verdict, "Use the code of their run.")
        return network.shapes.with_values(
            {name: x.astype(wanted[name].dtype, copy=False) for name, x in self.arrays.items()}
        )

    def merged(self, dtype: str | None = None, staging: Staging = IN_MEMORY) -> "Trained":
        """Returns the same model with its adapters merged into the kernels.

        Its base has the type `dtype`, or else float32, which alone keeps all that was learnt.
        """
        if not (lora := self.blueprint.lora):
            return self
        shapes = {
            name: jax.ShapeDtypeStruct(x.shape, dtype or "float32")
            if name in self.base_names and x.dtype.kind in "fV"
            else x
            for name, x in sorted(self.arrays.items())
            if not adapters.is_adapter(name)
        }
        arrays = staging.kept(shapes, adapters.merged(self.arrays, lora, shapes))
        plain = replace(self.blueprint, lora=None)
        return replace(self, blueprint=plain, arrays=arrays, base_names=frozenset())


def require_fit(found: Arrays, wanted: Arrays, verdict: str, fix: str) -> None:
    """Refuses arrays whose names or shapes are not the wanted ones, and lists them."""

    def size(among: Arrays, name: str) -> str:
        return shape_text(among[name].shape) if name in among else "absent"

    if misfits := [
        f"  {name} is {size(found, name)} in the file and {size(wanted, name)} in the model"
        for name in sorted(wanted.keys() | found.keys())
        if size(found, name) != size(wanted, name)
    ]:
        raise UserError("\n".join([f"{verdict}:", *misfits, fix]))
