"""The host's memory that an experiment takes at the least, found from shapes alone."""

import math
from dataclasses import dataclass

from ropeway.conf.schema import Experiment
from ropeway.devices.memory import require_memory
from ropeway.devices.target import TargetInfo
from ropeway.pipelines.training.summary import Summary

_BYTES_A_VALUE = 2  # of an activation, in the narrowest precision


@dataclass(frozen=True)
class Footprint:
    """The bytes of a program's state on all of this host's replicas, and of one layer's output."""

    state: int
    activations: int

    @classmethod
    def of(
        cls, state_bytes: int, summary: Summary, experiment: Experiment, info: TargetInfo
    ) -> "Footprint":
        if info.available is not None:  # on accelerators, of which the host holds one copy
            return cls(state_bytes, 0)
        widest = max((math.prod(layer.output_shape) for layer in summary.layers), default=0)
        rows = experiment.train.microbatch_size * len(info.own_replicas) // info.replicas
        return cls(state_bytes * len(info.own_replicas), widest * rows * _BYTES_A_VALUE)

    def require_room(self, experiment: Experiment, parameters: int, replicas: int) -> None:
        """Refuses it if it cannot fit, and names the settings that make it large."""
        sizes = {
            f"model.{key}": str(value).replace(" ", "")
            for key, value in experiment.model.options.items()
            if isinstance(value, int | list) and not isinstance(value, bool)
        }
        if replicas > 1:
            sizes["parallel.devices"] = str(replicas)
        if self.activations > self.state:
            sizes["train.batch_size"] = str(experiment.train.batch_size)
        named = ", ".join(f"{key}={value}" for key, value in sizes.items())
        require_memory(
            self.state + self.activations,
            f"With {named or experiment.model.target}, a model of {parameters:,} parameters",
            f"Lower {' or '.join(sizes)}." if sizes else "Use a smaller model.",
        )
