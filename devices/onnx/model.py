"""Converting a function of a batch into an ONNX model that takes any batch size.

The neutral graph has static shapes. So the function is translated for two batch sizes, and an axis
whose size differs between the two graphs depends on the batch size.
"""

import os
from collections.abc import Callable, Sequence
from itertools import zip_longest

import jax
import numpy as np
import onnx
from onnx import helper

from ropeway.devices.graph.ir import Node
from ropeway.devices.graph.recognition import keep_whole
from ropeway.devices.graph.translate import Translation
from ropeway.devices.onnx.lowerings import LOWERINGS, FixedBatchSize, Size, Writer
from ropeway.devices.target import Signature, Tree
from ropeway.errors import UserError

OPSET = 13  # old enough for every compiler that we know of
_BATCHES = 101, 102  # unlike any layer's size, so that the two graphs are simplified alike
_LARGE = 2**16  # entries of a matrix that is too large to fold
INPUT = "inputs"  # the input's name, if the batch is one array and not a dict
Forward = Callable[[dict[str, Tree], Tree], dict[str, jax.Array]]  # takes weights and a batch


def serialized(
    forward: Forward, weights: dict[str, np.ndarray], like: Tree, metadata: dict[str, str]
) -> bytes:
    """Returns the bytes of an ONNX model that computes `forward` for any batch size.

    `like` has the shape and type of a batch: one array, or a dict.
    """
    translation, other = (_translated(forward, weights, like, size) for size in _BATCHES)
    graph, wider = translation.graph, other.graph
    twins = dict(zip_longest(graph.names(), wider.names()))

    def sizes(node: Node) -> list[Size]:
        pairs = zip(node.shape, twins[node].shape, strict=True)
        return [(more - size, size - (more - size) * _BATCHES[0]) for size, more in pairs]

    inputs = dict(zip(_named(like), graph.fed, strict=True))
    writer, made = Writer(sizes, next(iter(inputs))), {x: name for name, x in inputs.items()}
    used = {x for node in (*graph.nodes, *graph.outputs) for x in (node, *node.inputs)}
    for node, (name, matrix) in zip(graph.state, _large_matrices(weights).items(), strict=True):
        writer.layer = name
        if node in used:
            made[node] = writer.constant(matrix)
    try:
        made = graph.walk(made, lambda node, *xs: _lowered(writer, node, twins[node], *xs))
    except FixedBatchSize:
        raise UserError(
            f"The model cannot be exported with a free batch size: {writer.layer or 'it'} "
            "computes with the batch's size or order. Treat every example alike."
        ) from None

    outputs: dict[str, Node] = translation.outputs(graph.outputs)
    if shared := sorted(inputs.keys() & outputs.keys()):
        raise UserError(f"An input and a prediction are both called {shared[0]}. Rename one.")
    writer.nodes += [helper.make_node("Identity", [made[x]], [name]) for name, x in outputs.items()]
    model = helper.make_model_gen_version(
        helper.make_graph(
            writer.nodes,
            "ropeway",
            [_declared(*pair) for pair in inputs.items()],
            [_declared(*pair) for pair in outputs.items()],
            writer.constants,
        ),
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="ropeway",
    )
    helper.set_model_props(model, metadata)
    onnx.checker.check_model(model)
    return model.SerializeToString()


def _lowered(writer: Writer, node: Node, twin: Node | None, *operands: str) -> str:
    """Writes a node, whose twin is the node in its place in the graph for the other batch size."""
    writer.layer = node.layer
    if twin is None or twin.op != node.op:
        raise FixedBatchSize
    if node.op != "constant":
        return LOWERINGS[node.op](writer, node, *operands)
    values = node.attrs["value"], twin.attrs["value"]
    if np.array_equal(*values, equal_nan=True):
        return writer.constant(values[0])
    has_rows_of_integers = node.dtype == "int32" and writer.sizes(node)[:1] == [(1, 0)]
    return (_positions if has_rows_of_integers else _repeated)(writer, node, values)


def _declared(name: str, node: Node) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(node.dtype))
    return helper.make_tensor_value_info(name, kind, ["batch", *node.shape[1:]])


def _repeated(writer: Writer, node: Node, values: Sequence[np.ndarray]) -> str:
    """Writes a constant that is the same for each example, such as a recurrent layer's start.

    `values` has the constant for each of the two batch sizes.
    """
    one = values[0][*(slice(each or None) for each, _ in writer.sizes(node))]
    for x in values:
        repeats = [whole // max(1, part) for whole, part in zip(x.shape, one.shape, strict=True)]
        if not np.array_equal(np.tile(one, repeats), x, equal_nan=True):
            raise FixedBatchSize
    counts = writer.op("Div", writer.shape(node), writer.ints(one.shape))
    return writer.op("Tile", writer.constant(one), counts)


def _positions(writer: Writer, node: Node, values: Sequence[np.ndarray]) -> str:
    """Writes integers that rise by a fixed stride from one example to the next.

    Such are the positions in the flattened batch that an index like `x[:, [0, 2]]` reads.
    """
    stride = values[0][1].flat[0] - values[0][0].flat[0]
    column = [-1] + [1] * (len(node.shape) - 1)
    within = [x - stride * np.arange(len(x), dtype=x.dtype).reshape(column) for x in values]
    first, step = (writer.constant(np.array(x, np.int64)) for x in (0, 1))
    numbers = writer.op("Range", first, writer.op("Gather", writer.shape(node), first), step)
    numbers = writer.op("Cast", numbers, to=onnx.TensorProto.INT32)
    starts = writer.op("Mul", numbers, writer.constant(stride))
    starts = writer.op("Reshape", starts, writer.ints(column))
    return writer.op("Add", starts, _repeated(writer, node, within))


def runner(content: bytes) -> Callable[[Tree], dict[str, np.ndarray]]:
    """Returns a function that runs a serialized model in ONNX Runtime, on the CPU."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, _named(inputs)), strict=True))


def _named(inputs: Tree) -> dict[str, np.ndarray]:
    return dict(sorted(inputs.items())) if isinstance(inputs, dict) else {INPUT: inputs}


def _large_matrices(weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: x for name, x in sorted(weights.items()) if x.ndim == 2 and x.size >= _LARGE}


def _translated(
    forward: Forward, weights: dict[str, np.ndarray], like: Tree, size: int
) -> Translation:
    """Translates `forward` for one batch size.

    Values that depend only on the weights are folded into constants. Large matrices are the
    exception, and become the graph's state: they are nearly all of a large model, and folding would
    hold them in memory ten times over.
    """
    rows = jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype), like)

    def step(state: Tree, _shared: Tree, batch: Tree) -> tuple[Tree, Tree]:
        return state, keep_whole(lambda: forward(weights | state, batch))

    return Translation(step, Signature.of(_large_matrices(weights), (), rows), 1, "ONNX", LOWERINGS)
