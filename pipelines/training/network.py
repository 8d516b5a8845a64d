"""An NNX model with its preprocessing, as pure functions of plain arrays."""

from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ropeway.devices.precision import DTYPES, matmul_precision, on_any_device
from ropeway.devices.sharding.layout import Resident
from ropeway.devices.target import Tree, on_host
from ropeway.pipelines.data.preprocessing import Inputs, preprocessed
from ropeway.pipelines.data.source import fields_of
from ropeway.pipelines.training.interception import intercept
from ropeway.pipelines.training.layer_calls import LayerCalls, cast
from ropeway.pipelines.training.randomness import Randomness
from ropeway.pipelines.training.state import Arrays, Weights
from ropeway.ranges import Precision

_COLLECTIONS = nnx.RngState, nnx.Param, ...  # random streams, parameters, and the statistics


class Forward(NamedTuple):
    """What one use of the model gave."""

    result: Tree  # of the function that used it
    output: Tree  # of the model's first call
    statistics: Arrays  # as they are afterwards
    activations: Arrays  # each layer's output, in the order of computation
    sown: dict[str, list[jax.Array]]  # the values that its layers gave to `sow`, by name


@dataclass(frozen=True, eq=False)
class Bound:
    """A task's `BoundModel`. The weights go to the device when it is first called.

    Weights that are sharded over JAX's devices stay so, and the compiler spreads the work.
    """

    structure: Any
    compiled: Callable[..., Tree]
    weights: Weights

    def __call__(self, function: Callable[..., Tree], inputs: Tree, state: Tree = ()) -> Tree:
        placed = jax.device_put((inputs, state), self._where)
        return self.compiled(function, self._where, self._placed, *placed)

    @cached_property
    def _where(self) -> jax.sharding.Sharding:
        """The place of inputs and results."""
        for x in filter(_is_on_a_mesh, self.weights.arrays.values()):
            return jax.NamedSharding(x.place.sharding.mesh, jax.P())
        return jax.sharding.SingleDeviceSharding(jax.local_devices()[0])

    @cached_property
    def _placed(self) -> Weights:
        def placed(x: Any) -> jax.Array:
            if _is_on_a_mesh(x):
                return x.place
            if not isinstance(x, jax.Array):
                return jax.device_put(np.asarray(x), self._where)
            is_there = x.sharding.device_set == self._where.device_set
            return x if is_there else jax.device_put(x.addressable_data(0), self._where)

        return jax.tree.map(placed, self.weights)


def _is_on_a_mesh(x: Any) -> bool:
    return isinstance(x, Resident) and isinstance(x.place, jax.Array)


class Network:
    """A model's structure. Its weights are given to each call."""

    def __init__(
        self,
        build: Callable[[nnx.Rngs], nnx.Module],
        preprocessing: Inputs,
        precision: Precision = "fp32",
        *,
        sync_batch_norm: bool = True,
    ) -> None:
        self.sync_batch_norm = sync_batch_norm  # whether it takes the statistics of all replicas
        self._build, self.preprocessing, self.precision = build, preprocessing, precision
        abstract = nnx.eval_shape(lambda: build(nnx.Rngs(jax.random.key(0))))
        self._graph, self._streams, *self._templates = nnx.split(abstract, *_COLLECTIONS)
        self.shapes = Weights(*map(_named, self._templates))
        self.kinds = {_dotted(path): type(layer) for path, layer in nnx.iter_modules(abstract)}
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
    def has_own_randomness(self) -> bool:
        """Whether it holds a random stream that is not an `nnx.Dropout`'s."""
        return not all(map(self._is_for_dropout, _named(self._streams)))

    def initial_weights(self, seed: int, given: Arrays | None = None) -> Weights:
        """Those not `given` are drawn on the host, so every device starts from the same bits."""
        given = given or {}
        with on_host():
            arrays = given | jax.device_get(self._draw(np.uint32(seed), frozenset(given)))
        return self.shapes.filled(arrays)

    def call(
        self,
        function: Callable[[Any, Any], Tree],
        weights: Weights,
        inputs: Tree,
        *,
        training: bool = False,
        randomness: Randomness | None = None,
        frozen: Collection[str] = (),
    ) -> Forward:
        """Calls `function(model, preprocessed inputs)` on one replica, from stored inputs."""
        arguments = function, weights, inputs, training, randomness or Randomness(), frozen
        return on_any_device(lambda: self._call(*arguments), self.precision)

    def _call(
        self,
        function: Callable[[Any, Any], Tree],
        weights: Weights,
        inputs: Tree,
        training: bool,
        randomness: Randomness,
        frozen: Collection[str],
    ) -> Forward:
        dtype = DTYPES[self.precision]
        model = self._assembled(weights._replace(params=cast(weights.params, dtype)), randomness)
        (model.train if training else model.eval)()
        for path, layer in nnx.iter_modules(model):
            if isinstance(layer, nnx.BatchNorm):
                layer.axis_name = randomness.replicas.axis if self.sync_batch_norm else None
                if _dotted((*path, "mean")) in frozen:
                    layer.use_running_average = True
        calls = LayerCalls(dtype, randomness if training else None)
        intercept(model, calls)
        with matmul_precision(self.precision):
            with jax.named_scope("preprocessing"):
                inputs = preprocessed(self.preprocessing, inputs)
                activations = OrderedDict(
                    (f"preprocessing.{name}".removesuffix(".inputs"), x)
                    for name, x in fields_of(cast(inputs, dtype)).items()
                )
            result = function(model, inputs)
        statistics, sown = self._state_after(model)
        return Forward(result, calls.output, statistics, activations | calls.activations, sown)

    def apply(self, weights: Weights, inputs: Tree) -> Tree:
        """The model's output for stored inputs, in evaluation mode."""
        return self.call(lambda model, x: model(x), weights, inputs).result

    def module(self, weights: Weights) -> nnx.Module:
        """The plain NNX module with these weights, in evaluation mode."""
        (model := self._assembled(weights, Randomness())).eval()
        return model

    def bound(self, weights: Weights) -> Bound:
        """The model with these weights, on JAX's own devices."""
        return Bound(self.structure, self._compiled, weights)

    @cached_property
    def _compiled(self) -> Callable[..., Tree]:
        def call(function: Any, where: Any, padded: Weights, inputs: Tree, state: Tree) -> Tree:
            weights = jax.tree.map(lambda x, y: x[*map(slice, y.shape)], padded, self.shapes)
            result = self.call(lambda model, x: function(model, x, state), weights, inputs).result
            return jax.lax.with_sharding_constraint(result, where)

        return jax.jit(call, static_argnums=(0, 1), donate_argnums=4)

    @cached_property
    def _draw(self) -> Callable[[Tree, frozenset[str]], Arrays]:
        def draw(seed: Tree, given: frozenset[str]) -> Arrays:
            model = self._build(nnx.Rngs(jax.random.key(seed)))
            _, params, statistics = map(_named, nnx.state(model, *_COLLECTIONS))
            return {name: x for name, x in (params | statistics).items() if name not in given}

        # It runs once, and optimising the random initialisers would take four times as long.
        unoptimised = {"xla_backend_optimization_level": 0}
        return jax.jit(draw, static_argnums=1, compiler_options=unoptimised)

    def _assembled(self, weights: Weights, randomness: Randomness) -> Any:
        def fresh(number: int, name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
            if not jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
                return jnp.zeros(like.shape, like.dtype)  # a stream's count
            return randomness.stream(number, like.shape, is_for_dropout=self._is_for_dropout(name))

        named = enumerate(_named(self._streams).items())
        streams = _filled(self._streams, {name: fresh(n, name, x) for n, (name, x) in named})
        return nnx.merge(self._graph, streams, *map(_filled, self._templates, weights))

    def _is_for_dropout(self, stream: str) -> bool:
        return issubclass(self.kinds.get(stream.rpartition(".rngs.")[0], object), nnx.Dropout)

    def _state_after(self, model: nnx.Module) -> tuple[Arrays, dict[str, list[jax.Array]]]:
        """The statistics, and whatever else the model holds now and did not before."""
        rest, known = nnx.state(model, *_COLLECTIONS)[-1], self.shapes.statistics
        sown: dict[str, list[jax.Array]] = {}
        for path, variable in nnx.to_flat_state(rest):
            if not any(f"{name}.".startswith(f"{_dotted(path)}.") for name in known):
                sown.setdefault(str(path[-1]), []).extend(jax.tree.leaves(variable))
        return {name: x for name, x in _named(rest).items() if name in known}, sown


def _dotted(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def _named(state: Tree) -> Arrays:
    return {
        jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value"): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }


def _filled(template: Tree, arrays: Arrays) -> Tree:
    leaves = [jnp.asarray(arrays[name]) for name in _named(template)]
    return jax.tree.unflatten(jax.tree.structure(template), leaves)
