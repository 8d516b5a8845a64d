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

from ropeway.conf.build import build
from ropeway.conf.schema import Component
from ropeway.devices.precision import DTYPES, matmul_precision
from ropeway.devices.replicas import Replicas
from ropeway.devices.runtime import on_host
from ropeway.devices.target import Tree
from ropeway.errors import UserError, shape_text
from ropeway.pipelines.data.preprocessing import Preprocessing
from ropeway.pipelines.training.interception import intercept
from ropeway.pipelines.training.state import Arrays, Weights
from ropeway.ranges import Precision

_COLLECTIONS = nnx.RngState, nnx.Param, ...  # random streams, parameters, and the statistics


class Forward(NamedTuple):
    logits: jax.Array  # [batch, classes] float32
    statistics: Arrays
    activations: Arrays  # each layer's output, in the order of computation


@dataclass(frozen=True)
class Layer:
    path: str
    kind: str
    output_shape: tuple[int, ...]
    parameters: int


class Network:
    def __init__(
        self,
        model: Component,
        preprocessing: Preprocessing,
        class_names: tuple[str, ...],
        precision: Precision,
    ) -> None:
        self.model, self.preprocessing = model, preprocessing
        self.class_names, self.precision = class_names, precision
        abstract = nnx.eval_shape(lambda: self._build(0))
        self._graph, self._random, *self._templates = nnx.split(abstract, *_COLLECTIONS)
        self._kinds = {
            ".".join(map(str, path)): type(layer).__name__
            for path, layer in nnx.iter_modules(abstract)
        }
        self.torch_names: dict[str, str] = getattr(abstract, "torch_names", dict)()
        self.shapes = Weights(*map(_named, self._templates))
        self.layers = self._checked_layers()

    def _build(self, seed: Tree, more_classes: int = 0) -> nnx.Module:
        model = build(
            self.model,
            "model",
            input_shape=self.preprocessing.input_shape,
            num_classes=len(self.class_names) + more_classes,
            rngs=nnx.Rngs(jax.random.key(seed)),
        )
        if not isinstance(model, nnx.Module):
            raise UserError(f"model._target_={self.model.target} does not give an nnx.Module.")
        return model

    @property
    def parameter_count(self) -> int:
        return sum(x.size for x in self.shapes.params.values())

    def head(self) -> set[str]:
        """The parameters whose shapes depend on the number of classes."""
        wider = jax.eval_shape(lambda: _weights_of(self._build(0, more_classes=1))).params
        return {name for name, x in self.shapes.params.items() if x.shape != wider[name].shape}

    def initial_weights(self, seed: int, given: Arrays | None = None) -> Weights:
        """Those not `given` are drawn on the host, so every device starts from the same bits."""
        given = given or {}
        with on_host():
            arrays = given | jax.device_get(self._draw(np.uint32(seed), frozenset(given)))
        return self.shapes.filled(arrays)

    @cached_property
    def _draw(self) -> Callable[[Tree, frozenset[str]], Arrays]:
        def draw(seed: Tree, given: frozenset[str]) -> Arrays:
            arrays = _weights_of(self._build(seed)).arrays
            return {name: x for name, x in arrays.items() if name not in given}

        # It runs once, and optimising the random initialisers would take four times as long.
        unoptimised = {"xla_backend_optimization_level": 0}
        return jax.jit(draw, static_argnums=1, compiler_options=unoptimised)

    def apply(
        self,
        weights: Weights,
        inputs: jax.Array,
        *,
        key: jax.Array | None = None,
        replicas: Replicas = Replicas(1),  # noqa: B008
        frozen: Collection[str] = (),
    ) -> Forward:
        """One replica's forward pass on stored inputs. With a `key`, it is in training mode."""
        dtype = DTYPES[self.precision]
        weights = weights._replace(params=_cast(weights.params, dtype))
        model = self._assembled(weights, key, replicas, frozen)
        activations: Arrays = OrderedDict()  # JAX sorts a plain dict's keys

        def around(
            path: str, layer: Any, call: Callable[..., Any], *args: Any, **kwargs: Any
        ) -> Any:
            with jax.named_scope(path):
                if isinstance(layer, nnx.Dropout) and key is not None:
                    output = _dropout(call, replicas, *args, **kwargs)
                else:
                    output = call(*args, **kwargs)
                output = _cast(output, dtype)  # or one float32 layer would promote all that follow
            if isinstance(output, jax.Array):
                calls = sum(name.partition("#")[0] == path for name in activations)
                activations[f"{path}#{calls + 1}" if calls else path] = output
            return output

        intercept(model, around)
        with matmul_precision(self.precision):
            with jax.named_scope("preprocessing"):
                inputs = activations["preprocessing"] = self.preprocessing(inputs).astype(dtype)
            logits = model(inputs).astype(jnp.float32)
        return Forward(logits, _weights_of(model).statistics, activations)

    def _assembled(
        self, weights: Weights, key: jax.Array | None, replicas: Replicas, frozen: Collection[str]
    ) -> Any:
        def fresh(index: int, like: jax.ShapeDtypeStruct) -> jax.Array:
            if not jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
                return jnp.zeros(like.shape, like.dtype)  # a stream's count
            stream = jax.random.fold_in(jax.random.key(0) if key is None else key, index)
            return jax.random.split(stream, like.shape)

        # The model's random streams start anew from each step's key, so they are never stored.
        leaves, structure = jax.tree.flatten(self._random)
        random = jax.tree.unflatten(structure, [fresh(*pair) for pair in enumerate(leaves)])
        model = nnx.merge(self._graph, random, *map(_filled, self._templates, weights))
        (model.eval if key is None else model.train)()
        for path, layer in nnx.iter_modules(model):
            if isinstance(layer, nnx.BatchNorm):
                layer.axis_name = replicas.axis
                if ".".join(map(str, (*path, "mean"))) in frozen:
                    layer.use_running_average = True
        return model

    def _checked_layers(self) -> list[Layer]:
        layers = []

        def trace(weights: Weights, inputs: jax.Array) -> jax.Array:
            forward = self.apply(weights, inputs)
            for name, output in forward.activations.items():
                own = [
                    x.size for path, x in weights.params.items() if path.rpartition(".")[0] == name
                ]
                kind = self._kinds.get(name.partition("#")[0], "")
                layers.append(Layer(name, kind, output.shape[1:], sum(own)))
            return forward.logits

        inputs = jax.ShapeDtypeStruct((2, *self.preprocessing.stored_shape), jnp.float32)
        shape = jax.eval_shape(trace, self.shapes, inputs).shape
        if shape != (2, len(self.class_names)):
            raise UserError(
                f"{self.model.target} gives {shape_text(shape)} for a batch of 2. "
                f"It must give one logit for each of the {len(self.class_names)} classes."
            )
        return layers


def _dropout(
    call: Callable[..., jax.Array], replicas: Replicas, inputs: jax.Array, **options: Any
) -> jax.Array:
    """Draws the mask for the global batch, so that the number of replicas does not change it."""
    ones = jnp.ones((replicas.parts * replicas.count * len(inputs), *inputs.shape[1:]))
    return inputs * replicas.own_rows(call(ones, **options)).astype(inputs.dtype)


def _cast(tree: Tree, dtype: Any) -> Tree:
    def is_float(x: Any) -> bool:
        return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)

    return jax.tree.map(lambda x: x.astype(dtype) if is_float(x) else x, tree)


def _weights_of(model: nnx.Module) -> Weights:
    _, params, statistics = nnx.state(model, *_COLLECTIONS)
    return Weights(_named(params), _named(statistics))


def _named(state: Tree) -> Arrays:
    return {
        jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value"): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }


def _filled(template: Tree, arrays: Arrays) -> Tree:
    leaves = [jnp.asarray(arrays[name]) for name in _named(template)]
    return jax.tree.unflatten(jax.tree.structure(template), leaves)
