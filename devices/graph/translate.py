"""Translating a step into a graph, and its arguments into the arrays that the graph takes."""

from collections.abc import Callable, Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ropeway.devices.graph.buffers import in_flat_buffers, packed, unpacked
from ropeway.devices.graph.builder import Builder
from ropeway.devices.graph.inline import Equation, Inliner, Known, Value, place
from ropeway.devices.graph.ir import BINARY, MEAN, UNARY, Graph, Node
from ropeway.devices.graph.layout import in_one_layout
from ropeway.devices.graph.rules import ints
from ropeway.devices.replicas import AXIS
from ropeway.devices.target import Signature, Step, Tree
from ropeway.errors import UserError

# Primitives that match an operator. Each entry maps their parameters to (operator, attributes).
_DIRECT: dict[str, Callable[..., tuple[str, Mapping[str, object]]]] = {
    **{name: lambda name=name, **_: (name, {}) for name in (*UNARY, *BINARY, "reshape", "rsqrt")},
    "graph_operator": lambda op, attrs, **_: (op, dict(attrs)),
    "jit": lambda **_: (MEAN, {}),  # the only call that is not inlined
    "argmax": lambda axes, **_: ("argmax", {"axis": int(axes[0])}),
    "cumsum": lambda axis, **_: ("cumsum", {"axis": int(axis)}),
    "split": lambda sizes, axis: ("split", {"axis": int(axis), "sizes": ints(sizes)}),
    "convert_element_type": lambda **_: ("cast", {}),
    "broadcast_in_dim": lambda **_: ("broadcast", {}),
    "transpose": lambda permutation: ("transpose", {"permutation": ints(permutation)}),
    "rev": lambda dimensions: ("reverse", {"axes": ints(dimensions)}),
    "concatenate": lambda dimension: ("concat", {"axis": int(dimension)}),
    "reduce_sum": lambda axes, **_: ("reduce_sum", {"axes": ints(axes)}),
    "reduce_max": lambda axes, **_: ("reduce_max", {"axes": ints(axes)}),
    "psum": lambda **_: ("all_reduce", {}),
    "all_gather": lambda **_: ("all_gather", {}),
    "reduce_scatter": lambda **_: ("reduce_scatter", {}),
    "slice": lambda start_indices, limit_indices, strides: (
        "slice",
        {
            "start": ints(start_indices),
            "stop": ints(limit_indices),
            "step": ints(strides or [1] * len(start_indices)),
        },
    ),
}


class Translation:
    """A step translated into a `Graph`, with the conversions of its inputs and outputs.

    `whole` names the whole operators that the back end lowers, beside the core ones.
    """

    def __init__(
        self,
        step: Step,
        signature: Signature,
        replicas: int,
        device: str,
        whole: Collection[str],
    ) -> None:
        self._replicas = replicas
        rows = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((x.shape[0] // replicas, *x.shape[1:]), x.dtype),
            signature.rows,
        )
        arguments = signature.state, signature.shared, rows
        trace = jax.make_jaxpr(step, axis_env=[(AXIS, replicas)], return_shape=True)
        jaxpr, (_, output_shapes) = trace(*arguments)
        self._state_tree = jax.tree.structure(signature.state)
        self._output_tree = jax.tree.structure(output_shapes)

        known_when = Known.ON_DEVICE, Known.ON_HOST, Known.ON_DEVICE
        state, shared, batch = (
            [Value(x, known) for x in jax.tree.leaves(tree)]
            for tree, known in zip(arguments, known_when, strict=True)
        )
        inliner = Inliner(replicas, {*whole, MEAN})
        results = inliner.inline(jaxpr, [*state, *shared, *batch])
        equations = _for_the_device(inliner, results)
        _refuse_unsupported(equations, device)

        made = {value for equation in equations for value in equation.outputs}
        used = dict.fromkeys([*(x for equation in equations for x in equation.inputs), *results])
        constants = [x for x in used if x not in made and x.known is Known.ALWAYS]
        from_host = [x for x in used if x not in made and x.known is Known.ON_HOST]
        self._host = inliner.host_function(shared, from_host, replicas)

        builder = Builder()
        nodes = _inputs(state, signature.state) | _inputs(batch, rows) | _inputs(from_host, None)
        for value, array in zip(constants, inliner.host_function([], constants, 1)(), strict=True):
            nodes[value] = builder.constant(np.asarray(array[0]))
        for equation in equations:
            operands = [nodes[x] for x in equation.inputs]
            nodes.update(zip(equation.outputs, _nodes(builder, equation, operands), strict=True))
        final = [nodes[value] for value in results]
        graph = Graph(
            state=[nodes[value] for value in state],
            fed=[nodes[value] for value in (*batch, *from_host)],
            nodes=builder.needed_by(final),
            updates={i: final[i] for i, old in enumerate(state) if final[i] is not nodes[old]},
            outputs=final[len(state) :],
        )
        self.graph = in_flat_buffers(in_one_layout(graph), replicas, "split" in whole)
        self.traffic = self.graph.traffic(replicas)
        beside_the_rows = [*(nodes[value] for value in from_host), *self.graph.outputs]
        self.capacity = signature.steps_per_chunk(replicas * sum(x.nbytes for x in beside_the_rows))

    def fed(self, shared: Tree, rows: Tree) -> list[np.ndarray]:
        """Returns each of the graph's fed inputs for a chunk, as [steps, replicas, ...]."""
        batch, values = jax.tree.leaves(rows), jax.tree.leaves(shared)
        by_step = [self._host(*(x[step] for x in values)) for step in range(len(batch[0]))]
        split = [x.reshape(len(x), self._replicas, -1, *x.shape[2:]) for x in batch]
        return split + [np.stack(x) for x in zip(*by_step, strict=True)]

    def flat_state(self, state: Tree) -> list[np.ndarray]:
        """Returns a new array for each of the graph's state inputs, as the device stores it."""
        leaves = dict(enumerate(jax.tree.leaves(state)))
        return [packed(node, leaves) for node in self.graph.state]

    def state(self, leaves: list[np.ndarray]) -> Tree:
        """Returns the step's state from the graph's state inputs. It reverses `flat_state`."""
        return jax.tree.unflatten(self._state_tree, unpacked(self.graph.state, leaves))

    def outputs(self, leaves: Sequence[object]) -> Tree:
        """Returns the graph's outputs in the tree structure of the step's outputs."""
        return jax.tree.unflatten(self._output_tree, leaves)


def _for_the_device(inliner: Inliner, results: list[Value]) -> list[Equation]:
    """Returns the equations that the device must compute for these results.

    They include broadcasts of values that the host knows, so that the host sends little.
    """
    wanted, chosen = set(results), []
    for equation in reversed(inliner.equations):
        on_device = any(value.known is Known.ON_DEVICE for value in equation.outputs)
        is_sent_to_device = on_device or equation.name == "broadcast_in_dim"
        if is_sent_to_device and wanted.intersection(equation.outputs):
            wanted.update(equation.inputs)
            chosen.append(equation)
    return chosen[::-1]


def _inputs(values: list[Value], named_like: Tree) -> dict[Value, Node]:
    paths = [path for path, _ in jax.tree.leaves_with_path(named_like)]
    labels = [jax.tree_util.keystr(path, simple=True, separator=".") for path in paths]
    labels = labels or [value.producer.layer if value.producer else "" for value in values]
    return {
        value: Node("input", (), value.aval.shape, value.aval.dtype.name, layer=label)
        for value, label in zip(values, labels, strict=True)
    }


def _nodes(builder: Builder, equation: Equation, operands: list[Node]) -> list[Node]:
    builder.layer = equation.layer
    params, result = equation.source.params, equation.outputs[0].aval
    op, attrs = _DIRECT[equation.source.primitive.name](**params)
    x = operands[0]
    if len(equation.outputs) > 1 or op in (MEAN, "split"):
        results = tuple((each.aval.shape, each.aval.dtype.name) for each in equation.outputs)
        return builder.add_several(op, operands, results=results, **attrs)
    if op == "broadcast":
        sizes = dict(zip(params["broadcast_dimensions"], x.shape, strict=True))
        operands = [builder.reshaped(x, tuple(sizes.get(axis, 1) for axis in range(result.ndim)))]
    elif op == "reshape" and (order := params.get("dimensions")):
        operands = [builder.transposed(x, order)]
    elif op == "pow":  # only JAX allows an integer exponent
        operands = [x, builder.add("cast", operands[1:], operands[1].shape, x.dtype)]
    return [builder.add(op, operands, result.shape, result.dtype.name, **attrs)]


def _refuse_unsupported(equations: list[Equation], device: str) -> None:
    uses = dict.fromkeys(f"  {what} in {place(e)}" for e in equations if (what := _unsupported(e)))
    if uses:
        raise UserError(
            "\n".join([f"{device} cannot run these operations:", *uses])
            + "\nWrite them with other operations, or use a JAX device such as device=cpu."
        )


def _unsupported(equation: Equation) -> str:
    """Returns what the graph cannot express about an equation, or "" if it is supported."""
    if equation.source.primitive.name not in _DIRECT:
        return f"{equation.name} {equation.refusal}".strip()
    dtype = equation.outputs[0].aval.dtype
    is_float = jnp.issubdtype(dtype, jnp.floating)
    if (
        (equation.name == "div" and not is_float)
        or (equation.name in ("and", "or", "not") and dtype != np.bool_)
        or not (is_float or dtype == np.bool_ or jnp.issubdtype(dtype, jnp.integer))
    ):
        return f"{equation.name} on {dtype}"
    return ""
