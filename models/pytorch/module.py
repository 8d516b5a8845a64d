"""The NNX module that replays a graph, with a layer for each of PyTorch's under the same path."""

import functools
import itertools
import operator
import types
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ropeway.models.protocols import Arrays
from ropeway.models.pytorch.graph import Graph, Node, Pass, names_in, resolved
from ropeway.models.pytorch.layers import call_layer, layers_of, owner_of
from ropeway.models.pytorch.layout import ChannelsLast, plain
from ropeway.models.pytorch.operators import ON_RANGES, OPERATORS, RANDOM_OPERATORS, SIZE_OPERATORS


class Buffer(nnx.Variable):
    """An entry of the state dict that is no parameter."""


class Scope(nnx.Module):
    """One of PyTorch's modules. Its nodes run inside its call, which names and records them."""

    def __call__(self, run: Callable[[], Any]) -> Any:
        return run()


class Noise(nnx.Dropout):
    """The source of all random numbers. As a dropout, it is asked for those of the global batch."""

    def __call__(self, ones: jax.Array, *, sample: Callable[..., jax.Array]) -> jax.Array:  # type: ignore[override]
        assert self.rngs is not None
        return sample(self.rngs(), ones.shape).astype(ones.dtype)


class Imported(nnx.Module):
    """A PyTorch module, computed from its graph. Its arrays start as zeros."""

    def __init__(self, graph: Graph, rngs: nnx.Rngs) -> None:
        self._graph = graph
        self.deterministic = False  # which NNX sets in `train` and `eval`
        self._noise = Noise(0.0, rngs=rngs)
        layers = layers_of(graph)
        for path in sorted(graph.kinds):  # a module comes before those inside it
            layer = layers.get(path)
            made = layer.kind(**layer.settings, rngs=rngs) if layer else _scope(graph.kinds[path])()
            _put(self, path, made)
        for theirs, ours in names_of(graph).items():
            path, _, leaf = theirs.rpartition(".")
            if path not in layers or leaf not in layers[path].leaves:
                array = graph.arrays[theirs]
                zeros = _moved(ours, jnp.zeros(array.shape, array.dtype), (0, 1), (-1, -2))
                _put(self, ours, Buffer(zeros) if array.role == "buffer" else nnx.Param(zeros))

    def __call__(self, inputs: jax.Array | Mapping[str, jax.Array]) -> Any:
        """Returns the output for one array or a dict of them. Images have their channels last."""
        named = inputs if isinstance(inputs, Mapping) else dict.fromkeys(self._graph.inputs, inputs)
        forward = self._graph.eval if self.deterministic else self._graph.train
        return _Replay(self, forward, {f"<{name}>": x for name, x in named.items()}).run()

    @property
    def ignores_padding(self) -> bool:
        return self._graph.ignores_padding

    def torch_names(self) -> dict[str, str]:
        """Returns PyTorch's name for each array."""
        return {ours: theirs for theirs, ours in names_of(self._graph).items()}

    def torch_arrays(self, arrays: Mapping[str, np.ndarray]) -> Arrays:
        """Returns a state dict with each tied array once."""
        return {self._graph.ties.get(name, name): x for name, x in arrays.items()}

    def stored_arrays(self, arrays: Mapping[str, np.ndarray]) -> Arrays:
        """Returns every entry of the state dict."""
        whole = dict(arrays) | {name: np.zeros((), np.int64) for name in self._graph.counters}
        return whole | {name: whole[first] for name, first in self._graph.ties.items()}


def _at(model: Imported, path: str) -> Any:
    """Returns the layer or the variable at a path."""
    return operator.attrgetter(path)(model)


def _put(model: Imported, path: str, value: nnx.Module | nnx.Variable) -> None:
    parent, _, name = path.rpartition(".")
    setattr(_at(model, parent) if parent else model, name, value)


@functools.lru_cache(16)
def names_of(graph: Graph) -> dict[str, str]:
    """Returns the name of each of PyTorch's arrays in the NNX module. Only a layer's differ."""
    names = {name: name for name in graph.arrays}
    for path, layer in layers_of(graph).items():
        own = {f"{path}.{theirs}": f"{path}.{ours}" for theirs, ours in layer.leaves.items()}
        names |= {theirs: ours for theirs, ours in own.items() if theirs in names}
    return names


def last_layer(graph: Graph) -> str:
    """Returns the path of the last linear layer or convolution, which gives the outputs."""
    layers = layers_of(graph)
    paths = (x for x in map(owner_of, reversed(graph.eval.nodes)) if x in layers)
    return next((x for x in paths if "kernel" in layers[x].leaves.values()), "")


def groups_of(graph: Graph, names: Collection[str]) -> dict[str, list[str]]:
    """Returns those of a model's arrays that the patterns in Ropeway's recipes stand for."""
    inside = {name: name.rpartition(".")[0] for name in names}
    head = {name.rpartition(".")[0] for name in graph.head} or {last_layer(graph)}
    norms = {path for path, layer in layers_of(graph).items() if layer.kind is nnx.BatchNorm}
    groups = {
        "head": [name for name in names if inside[name] in head],
        "body": [name for name in names if inside[name] not in head],
        "*.norm": [name for name in names if inside[name] in norms or ".norm." in name],
    }
    return {pattern: found for pattern, found in groups.items() if pattern not in graph.kinds}


@functools.cache
def _scope(kind: str) -> type:
    """Returns a class with the name of PyTorch's, for the table of layers and for weight decay."""
    return types.new_class(kind, (Scope,))


def _moved(name: str, x: jax.Array, old: tuple[int, int], new: tuple[int, int]) -> jax.Array:
    """Whatever is called `kernel` is held in Flax's layout, also if PyTorch calls it so."""
    return jnp.moveaxis(x, old, new) if name.rpartition(".")[2] == "kernel" and x.ndim > 1 else x


class _Replay:
    """One forward pass: the values so far, by their names."""

    def __init__(self, model: Imported, forward: Pass, inputs: dict[str, Any]) -> None:
        self._model = model
        self._graph = model._graph
        self._forward = forward
        self._values = inputs
        self._layers = layers_of(model._graph)
        # Sizes are computed when they are read, as they belong to no module.
        self._sizes = {node.name: node for node in forward.nodes if node.op in SIZE_OPERATORS}
        self._readers = Counter(name for node in forward.nodes for name in node.reads)
        self._readers.update(names_in([forward.output, forward.updates]))

    def run(self) -> Any:
        self._run([x for x in self._forward.nodes if x.name not in self._sizes], depth=0)
        for name, new in plain(resolved(self._forward.updates, self._read)).items():
            variable = _at(self._model, names_of(self._graph)[name])
            variable[...] = jax.lax.stop_gradient(new).astype(variable.dtype)
        return plain(resolved(self._forward.output, self._read))

    def _run(self, nodes: Sequence[Node], depth: int) -> None:
        """Runs nodes that are all in the same `depth` modules, and calls those further inside."""
        for call, group in itertools.groupby(nodes, lambda node: node.calls[depth : depth + 1]):
            if not call:
                for node in group:
                    try:
                        self._values[node.name] = self._computed(node)
                    except Exception as error:
                        error.add_note(f", at {node.op}{node.place}")
                        raise
            elif call[0][0] in self._layers:  # Flax's layer is called by its own node
                self._run([*group], depth + 1)
            else:
                self._run_module(call[0][0], [*group], depth + 1)

    def _run_module(self, path: str, nodes: list[Node], depth: int) -> None:
        """Calls a module, whose output is all that is read outside it."""
        inside = Counter(name for node in nodes for name in node.reads)
        leaving = [node.name for node in nodes if self._readers[node.name] > inside[node.name]]

        def run() -> Any:
            self._run(nodes, depth)
            found = [self._values[name] for name in leaving]
            held = [x.held if isinstance(x, ChannelsLast) else x for x in found]
            return held[0] if len(held) == 1 else held

        output = _at(self._model, path)(run)
        for name, x in zip(leaving, [output] if len(leaving) == 1 else output, strict=True):
            is_held = isinstance(self._values.get(name), ChannelsLast)
            self._values[name] = ChannelsLast(x) if is_held else x

    def _computed(self, node: Node) -> Any:
        if (path := owner_of(node)) in self._layers:
            x = resolved(node.args[0], self._read)
            return call_layer(_at(self._model, path), node.op, x)

        def read(name: str) -> Any:
            is_range = isinstance(x := self._read(name), np.ndarray)
            return jnp.asarray(x) if is_range and node.op not in ON_RANGES else x

        args, kwargs = resolved([node.args, node.kwargs], read)
        if node.op in RANDOM_OPERATORS:
            draw = functools.partial(self._draw, node.batch_axis)
            return RANDOM_OPERATORS[node.op](draw, *args, **kwargs)
        return OPERATORS[node.op](*args, **kwargs)

    def _draw(
        self, axis: int | None, sample: Callable[..., jax.Array], shape: Sequence[int]
    ) -> jax.Array:
        """Draws with the batch's axis first. Without one, all pieces of the batch draw the same."""

        def for_all(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
            return jnp.broadcast_to(sample(key, shape[1:]), shape)

        if axis is None:
            return self._model._noise(jnp.ones((1, *shape)), sample=for_all)[0]
        ones = jnp.moveaxis(jnp.ones(shape), axis, 0)
        return jnp.moveaxis(self._model._noise(ones, sample=sample), 0, axis)

    def _read(self, name: str) -> Any:
        if name in self._graph.arrays:
            ours = names_of(self._graph)[name]
            return _moved(ours, _at(self._model, ours)[...], (-1, -2), (0, 1))
        if name in self._graph.constants:
            return jnp.asarray(self._graph.constants[name].values)
        return self._computed(self._sizes[name]) if name in self._sizes else self._values[name]
