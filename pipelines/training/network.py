"""An NNX model with its preprocessing, as pure functions of plain arrays."""

import itertools
import operator
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ropeway.devices.precision import DTYPES, matmul_precision, on_any_device
from ropeway.devices.target import Rewrite, Tree, on_host
from ropeway.models.protocols import says
from ropeway.pipelines.data.fields.preprocessing import Inputs
from ropeway.pipelines.data.fields.values import fields_of
from ropeway.pipelines.system.array_files import IN_MEMORY, Staging
from ropeway.pipelines.training.bound import BoundNetwork
from ropeway.pipelines.training.interception import LayerCalls, cast, dotted, intercept
from ropeway.pipelines.training.randomness import Randomness
from ropeway.pipelines.training.state import Arrays, Weights
from ropeway.ranges import Precision

_COLLECTIONS = nnx.RngState, nnx.Param, ...  # random streams, parameters, and the statistics


class Forward(NamedTuple):
    """The record of one forward pass, in which `Network.call` gave the model to a function."""

    result: Tree  # what the function returned
    output: Tree  # what the model returned, the first time that the function called it
    statistics: Arrays  # the model's statistics after the pass
    activations: Arrays  # each layer's output, in the order of computation
    sown: dict[str, list[jax.Array]]  # the values that the layers gave to `sow`, by name


@runtime_checkable
class Measures(Protocol):
    """A layer with statistics that come from one of the model's inputs, before training."""

    input_name: str

    def measure(self, inputs: np.ndarray) -> Arrays:
        """Returns its statistics by name, for preprocessed examples of the training split."""


class Network:
    """A model's structure and preprocessing. It holds no weights: each call is given them."""

    def __init__(
        self,
        build: Callable[[nnx.Rngs], nnx.Module],
        preprocessing: Inputs,
        precision: Precision = "fp32",
        *,
        sync_batch_norm: bool = True,
        widens_late: bool = False,
    ) -> None:
        # Whether float32 leaves it to each layer to widen its weights, and so copies none.
        self._widens_late = widens_late
        self.sync_batch_norm = sync_batch_norm  # whether batch norm averages over all replicas
        self._build, self.preprocessing, self.precision = build, preprocessing, precision
        abstract = nnx.eval_shape(lambda: build(nnx.Rngs(jax.random.key(0))))
        self._graph, self._streams, *self._templates = nnx.split(abstract, *_COLLECTIONS)
        self.shapes = Weights(*map(_by_path, self._templates))
        # Each layer's class, by its path.
        self.kinds = {dotted(path): type(layer) for path, layer in nnx.iter_modules(abstract)}
        self.structure: Any = abstract  # the module, with shapes in place of its arrays

    @property
    def parameter_count(self) -> int:
        return sum(x.size for x in self.shapes.params.values())

    @property
    def batch_statistics(self) -> list[str]:
        """The names of batch norm's running moments."""
        layers = {name: self.kinds.get(name.rpartition(".")[0]) for name in self.shapes.statistics}
        return [name for name, kind in layers.items() if kind and issubclass(kind, nnx.BatchNorm)]

    @property
    def own_statistics(self) -> set[str]:
        """The names of the other statistics that a step may change."""
        measuring = {
            dotted(k) for k, x in nnx.iter_modules(self.structure) if isinstance(x, Measures)
        }
        names = self.shapes.statistics.keys() - {*self.batch_statistics}
        return {name for name in names if name.rpartition(".")[0] not in measuring}

    def frozen_modules(self, frozen: Collection[str]) -> set[str]:
        """Returns the paths of the modules that are made of layers, all of which are frozen."""

        def around(names: Iterable[str], skipped: int) -> set[str]:
            paths = (name.split(".") for name in names)
            return {".".join(x[:end]) for x in paths for end in range(1, len(x) - skipped)}

        return around(frozen, 1) - around(self.shapes.arrays.keys() - frozen, 0)

    def stored_inputs(self, batch_size: Any) -> Tree:
        """Returns the shapes and types of a batch of new examples, whose size may be symbolic."""
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((batch_size, *x.stored_shape), x.dtype),
            self.preprocessing,
        )

    def preprocessed(self, stored: Tree) -> Tree:
        """Returns what the model reads for a batch of stored inputs."""
        return jax.tree.map(lambda preprocess, x: preprocess(x), self.preprocessing, stored)

    def measured(self, sample: Callable[[str], np.ndarray]) -> Arrays:
        """Returns what layers measure. `sample` gives stored examples of an input, by its name."""
        found, by_name = dict[str, Any](), fields_of(self.preprocessing)
        for path, layer in nnx.iter_modules(self.structure):
            if isinstance(layer, Measures):
                name = layer.input_name if isinstance(self.preprocessing, dict) else "inputs"
                with on_host():
                    inputs = np.asarray(jax.jit(by_name[name])(sample(name)))
                found |= {dotted((*path, k)): x for k, x in layer.measure(inputs).items()}
        return found

    def initial_weights(
        self, seed: int, given: Arrays | None = None, staging: Staging = IN_MEMORY
    ) -> Weights:
        """Returns the `given` arrays in the network's types, and the others from the seed.

        They are initialised on the host, so every device starts from the same bits.
        """
        wanted, given = self.shapes.arrays, given or {}
        missing = sorted(wanted.keys() - given.keys())
        others = sorted(name for name, x in given.items() if x.dtype != wanted[name].dtype)

        def initialised() -> Iterator[np.ndarray]:
            for group in staging.groups([wanted[name] for name in missing]):
                names = tuple(missing[index] for index in group)
                with on_host():
                    arrays = jax.device_get(self._initialise(np.uint32(seed), names))
                yield from arrays

        arrays = itertools.chain(initialised(), map(given.get, others))
        made = staging.kept([wanted[name] for name in missing + others], arrays)
        return self.shapes.with_values(given | dict(zip(missing + others, made, strict=True)))

    def call(
        self,
        function: Callable[[Any, Any], Tree],
        weights: Weights,
        inputs: Tree,
        *,
        training: bool = False,
        randomness: Randomness | None = None,
        frozen: Collection[str] = (),
        known: Arrays | None = None,
    ) -> Forward:
        """Calls `function(model, preprocessed inputs)` on one replica, and records the pass.

        `inputs` [rows, ...] are as the dataset stores them. The model is rebuilt from `weights` for
        this call, and computes in the network's precision. A batch norm whose statistics are named
        in `frozen` uses its running averages even in training, and a module that is all frozen has
        no dropout if it says `evaluates_when_frozen`. `known` are layers' outputs, by path.
        """
        arguments = function, weights, inputs, training, randomness or Randomness(), frozen
        return on_any_device(lambda: self._call(*arguments, known or {}), self.precision)

    def _call(
        self,
        function: Callable[[Any, Any], Tree],
        weights: Weights,
        inputs: Tree,
        training: bool,
        randomness: Randomness,
        frozen: Collection[str],
        known: Arrays,
    ) -> Forward:
        dtype = DTYPES[self.precision]
        if not (self._widens_late and dtype == jnp.float32):
            weights = weights._replace(params=cast(weights.params, dtype))
        model = self._assemble(weights, randomness)
        (model.train if training else model.eval)()
        all_frozen = self.frozen_modules(frozen)
        for path, layer in nnx.iter_modules(model):
            if dotted(path) in all_frozen and says(layer, "evaluates_when_frozen"):
                layer.eval()
            if isinstance(layer, nnx.BatchNorm):
                layer.axis_name = randomness.replicas.axis if self.sync_batch_norm else None
                if dotted((*path, "mean")) in frozen:
                    layer.use_running_average = True
        calls = LayerCalls(dtype, randomness if training else None, known)
        intercept(model, calls)
        with matmul_precision(self.precision):
            with jax.named_scope("preprocessing"):
                inputs = self.preprocessed(inputs)
                activations = OrderedDict(
                    (f"preprocessing.{name}".removesuffix(".inputs"), x)
                    for name, x in fields_of(cast(inputs, dtype)).items()
                )
            result = function(model, inputs)
        statistics, sown = self._statistics_and_sown(model)
        return Forward(result, calls.output, statistics, activations | calls.activations, sown)

    def apply(self, weights: Weights, inputs: Tree) -> Tree:
        """Returns the model's output for raw inputs [rows, ...], in evaluation mode."""
        return self.call(lambda model, x: model(x), weights, inputs).result

    def module(self, weights: Weights) -> nnx.Module:
        """Returns the plain NNX module with these weights, in evaluation mode."""
        (model := self._assemble(weights, Randomness())).eval()
        return model

    def bound(self, weights: Weights, rewrite: Rewrite = operator.call) -> BoundNetwork:
        """Returns a callable model with these weights, which runs on JAX's own devices."""
        return BoundNetwork(self.structure, partial(self._jitted_call, rewrite), weights)

    @cached_property
    def _jitted_call(self) -> Callable[..., Tree]:
        def call(
            rewrite: Rewrite, function: Any, sharding: Any, padded: Weights, *given: Tree
        ) -> Tree:
            # Sharded arrays may be padded, so that they divide among the devices.
            weights = jax.tree.map(lambda x, y: x[*map(slice, y.shape)], padded, self.shapes)
            inputs, state = given
            result = rewrite(
                lambda: (
                    self.call(lambda model, x: function(model, x, state), weights, inputs).result
                )
            )
            return jax.lax.with_sharding_constraint(result, sharding)

        return jax.jit(call, static_argnums=(0, 1, 2), donate_argnums=5)

    @cached_property
    def _initialise(self) -> Callable[[Tree, tuple[str, ...]], list[jax.Array]]:
        def initialise(seed: Tree, names: tuple[str, ...]) -> list[jax.Array]:
            model = self._build(nnx.Rngs(jax.random.key(seed)))
            _, params, statistics = map(_by_path, nnx.state(model, *_COLLECTIONS))
            return [*map((params | statistics).__getitem__, names)]

        # This program runs once, and with XLA's optimisations it would take four times as long.
        unoptimised = {"xla_backend_optimization_level": 0}
        return jax.jit(initialise, static_argnums=1, compiler_options=unoptimised)

    def _assemble(self, weights: Weights, randomness: Randomness) -> Any:
        """Builds the NNX module from its weights, with random streams that start afresh."""

        def stream_state(number: int, name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
            if not jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
                return jnp.zeros(like.shape, like.dtype)  # a stream's count
            return randomness.stream(number, like.shape, is_for_dropout=self._is_for_dropout(name))

        numbered = enumerate(_by_path(self._streams).items())
        states = {name: stream_state(number, name, x) for number, (name, x) in numbered}
        streams = _fill(self._streams, states)
        return nnx.merge(self._graph, streams, *map(_fill, self._templates, weights))

    def _is_for_dropout(self, stream: str) -> bool:
        return issubclass(self.kinds.get(stream.rpartition(".rngs.")[0], object), nnx.Dropout)

    def _statistics_and_sown(self, model: nnx.Module) -> tuple[Arrays, dict[str, list[jax.Array]]]:
        """Returns the model's statistics after a pass, and the values that the pass has sown."""
        rest, known = nnx.state(model, *_COLLECTIONS)[-1], self.shapes.statistics
        sown: dict[str, list[jax.Array]] = {}
        for path, variable in nnx.to_flat_state(rest):
            if not any(f"{name}.".startswith(f"{dotted(path)}.") for name in known):
                sown.setdefault(str(path[-1]), []).extend(jax.tree.leaves(variable))
        return {name: x for name, x in _by_path(rest).items() if name in known}, sown


def _by_path(state: Tree) -> Arrays:
    return {
        jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value"): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }


def _fill(template: Tree, arrays: Arrays) -> Tree:
    """Returns a tree like `template`, with the leaves from `arrays`. It undoes `_by_path`."""
    leaves = [jnp.asarray(arrays[name]) for name in _by_path(template)]
    return jax.tree.unflatten(jax.tree.structure(template), leaves)
