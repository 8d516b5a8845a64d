"""The memory that an experiment takes on each device, and what would make it fit."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from ropeway.conf.schema import Experiment
from ropeway.devices.memory import bytes_text, is_out_of_memory, usable_memory
from ropeway.devices.target import TargetInfo, Tree, size_in_bytes
from ropeway.errors import UserError
from ropeway.pipelines.system.array_files import GROUP_BYTES
from ropeway.pipelines.training.state import TrainState
from ropeway.pipelines.training.summary import Summary

_BYTES_PER_ACTIVATION = 2  # in the narrowest precision
_COPIES = 3  # of an array on its way from the devices: its shards, the whole, and that in order
_LARGE_FRACTION = 0.2  # of the total; advice skips whatever takes less


@dataclass(frozen=True)
class Footprint:
    """An estimate of the bytes that each device needs, by what they hold."""

    experiment: Experiment
    info: TargetInfo
    parameters: int  # a count, not bytes
    weights: int
    optimizer: int  # the optimizer's state, and any moving average of the weights
    gradients: int
    activations: int  # including a step's other temporary arrays
    host_state: int  # the whole state, of which the host has a copy when it starts and saves
    largest_parameter: int  # unsharded
    is_lower_bound: bool = True

    @classmethod
    def from_shapes(
        cls,
        experiment: Experiment,
        info: TargetInfo,
        summary: Summary,
        state: TrainState,
        gradients: Tree = (),
    ) -> "Footprint":
        """Returns a lower bound, in which the widest layer's output stands for the activations."""
        optimizer_state, params = (state.optimizer, state.average), state.weights.params.values()
        widest = max((math.prod(layer.output_shape) for layer in summary.layers), default=0)
        activations = (
            widest * experiment.train.microbatch_size // info.replicas * _BYTES_PER_ACTIVATION
        )
        return cls(
            experiment,
            info,
            parameters=sum(x.size for x in params),
            weights=size_in_bytes(info.sharding.shapes((state.weights, state.teachers))),
            optimizer=size_in_bytes(info.sharding.shapes(optimizer_state)),
            gradients=size_in_bytes(info.sharding.shapes(gradients)),
            activations=activations,
            host_state=size_in_bytes((state.weights, state.teachers, optimizer_state)),
            largest_parameter=max(map(size_in_bytes, params), default=0),
        )

    def with_peak(self, peak: int | None) -> "Footprint":
        """Returns a copy whose activations follow from the peak memory that a program reports."""
        if peak is None:
            return self
        gradients = min(self.gradients, rest := max(peak - self.state, 0))
        return replace(
            self, gradients=gradients, activations=rest - gradients, is_lower_bound=False
        )

    @property
    def state(self) -> int:
        return self.weights + self.optimizer

    @property
    def total(self) -> int:
        return self.state + self.gradients + self.activations

    @property
    def host_total(self) -> int:
        """The bytes needed in this host's memory, which on a CPU also holds the replicas."""
        cpu_replicas = len(self.info.own_replicas) if self.info.available is None else 0
        return max(self.host_copies, cpu_replicas * self.total)

    @property
    def host_copies(self) -> int:
        """The bytes of the state in the host's memory. A sharded state is staged in files."""
        staged = _COPIES * max(self.largest_parameter, GROUP_BYTES)
        return min(self.host_state, staged) if self.info.sharding else self.host_state

    def describe(self) -> str:
        """Returns the total and its breakdown, as one line for the user."""
        least = "at least " if self.is_lower_bound else ""
        offered = f", of {bytes_text(self.info.memory)}" if self.info.memory else ""
        return (
            f"{least}{bytes_text(self.total)} on each device{offered}: "
            f"weights {bytes_text(self.weights)}, optimizer state {bytes_text(self.optimizer)}, "
            f"activations and gradients {least}{bytes_text(self.gradients + self.activations)}"
        )

    def shortage(self) -> str:
        """Returns why the experiment cannot fit and which settings would help, or "" if it fits."""
        info, sizes = self.info, self._size_settings()
        if info.memory and self.total > info.memory:
            need = f"{bytes_text(self.total)} on each device, and each has"
            room = info.memory
        elif self.host_total > (room := usable_memory()):
            need = f"{bytes_text(self.host_total)} of memory, and this machine has"
        else:
            return ""
        named = ", ".join(f"{key}={value}" for key, value in sizes.items())
        lower = f"lower {' or '.join(sizes)}" if sizes else "use a smaller model"
        sentences = [
            f"With {named or self.experiment.model.target}, a model of {self.parameters:,} "
            f"parameters needs about {need} {bytes_text(room)}."
        ]
        if self.host_copies > usable_memory():
            sentences.append(f"Of that, {self.host_note}.")
        advice = self.advice()
        sentences.append(f"{advice} Or {lower}." if advice else f"{lower[0].upper()}{lower[1:]}.")
        return " ".join(sentences)

    @property
    def host_note(self) -> str:
        whole = bytes_text(self.host_state)
        if self.host_copies == self.host_state:
            return f"each host holds the whole state of {whole} for a while"
        return (
            f"each host holds about {bytes_text(self.host_copies)} of the state at a time, and "
            f"maps the whole of {whole} from files"
        )

    def require_room(self) -> None:
        """Raises `UserError` if the experiment cannot fit, except in a dry run."""
        if not self.info.is_dry and (why := self.shortage()):
            raise UserError(why)

    def advice(self) -> str:
        """Returns a sentence with the settings that would save much memory, or "" if none would."""
        lasting = self.state + self.gradients
        return _advice(
            self.experiment,
            self.info,
            state=lasting > _LARGE_FRACTION * self.total,
            activations=self._batch_activations > _LARGE_FRACTION * self.total,
            # Two microbatches halve the activations, but need a buffer for the summed gradients.
            accumulation=self._batch_activations > 2 * self.gradients,
        )

    @property
    def _batch_activations(self) -> int:
        """The bytes of activations that grow with the batch.

        With sharding, the peak also holds one layer's gathered weights, their gradient and a copy
        of that gradient, which are subtracted here.
        """
        return max(self.activations - 3 * self.largest_parameter * bool(self.info.sharding), 0)

    def _size_settings(self) -> dict[str, str]:
        """Returns the settings that make the footprint large, with their values."""
        sizes = {
            f"model.{key}": str(value).replace(" ", "")
            for key, value in self.experiment.model.options.items()
            if isinstance(value, int | list) and not isinstance(value, bool)
        }
        if self.info.replicas > 1 and self.info.available is None and not self.info.sharding:
            sizes["parallel.devices"] = str(self.info.replicas)
        if self._batch_activations > self.state:
            sizes["train.batch_size"] = str(self.experiment.train.batch_size)
        return sizes


@contextmanager
def out_of_memory_explained(
    experiment: Experiment, info: TargetInfo, footprint: Footprint | None = None
) -> Iterator[None]:
    """Turns a device's own error for a failed allocation into one message with advice."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        sentences = [f"device={info.name} ran out of memory."]
        if footprint:
            sentences += [f"Training needs {footprint.describe()}.", footprint.advice()]
        else:
            sentences.append(_advice(experiment, info, state=True, activations=True))
        sentences.append("Check too that nothing else is using the device.")
        raise UserError(" ".join(filter(None, sentences))) from error


def _advice(
    experiment: Experiment,
    info: TargetInfo,
    *,
    state: bool,
    activations: bool,
    accumulation: bool = True,
) -> str:
    train, remedies = experiment.train, []
    has_own_memory = info.available is not None  # a CPU's devices all share the host's
    if state and info.sharding and has_own_memory:
        remedies.append("more devices for parallel=fsdp")
    elif state and not info.sharding and "fsdp" in info.capabilities:
        among = f"the {info.replicas} devices" if info.replicas > 1 else "several accelerators"
        remedies.append(f"parallel=fsdp, which shares the state among {among}")
    if activations:
        rows = train.microbatch_size // info.replicas
        factor = next((n for n in range(2, rows + 1) if rows % n == 0), None)
        if factor and accumulation:
            remedies.append(f"train.accumulate={factor * train.accumulate} or more")
        half_precisions = [x for x in ("bf16", "fp16") if x in info.capabilities]
        if half_precisions and train.precision not in half_precisions:
            remedies.append(f"half precision, with train.precision={half_precisions[0]}")
        if (remat := experiment.model.options.get("remat")) is not True:
            how = "nnx.remat in the model's code" if remat is None else "model.remat=true"
            remedies.append(f"rematerialisation, with {how}")
    return f"What would help: {'; '.join(remedies)}." if remedies else ""
