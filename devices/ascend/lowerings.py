"""The portable form of each operator: MindSpore calls that have kernels for Ascend and the CPU.

The rehearsal runs all of these. A card runs those for which `compiled` has no better form.
"""

from operator import add

import jax.numpy as jnp

from ropeway.devices.ascend import attention
from ropeway.devices.ascend.source import Calls, Lowering, Name, primitive
from ropeway.devices.graph.ir import Node

_MOST_SPLIT_RESULTS = 200  # `ms.jit` recurses over a split's results, and fails near 250


def _function(name: str) -> Lowering:
    return lambda call, _node, *operands: call(f"ops.{name}", *operands)


def _reduction(name: str) -> Lowering:
    return lambda call, node, x: call(primitive(f"ops.{name}"), x, node.attrs["axes"])


def _matmul(call: Calls, node: Node, a: Name, b: Name) -> Name:
    kind = "ops.MatMul" if len(node.shape) == 2 else "ops.BatchMatMul"
    return call(primitive(kind, node.attrs["transpose_a"], node.attrs["transpose_b"]), a, b)


def _convolution(kind: str, node: Node, **more: object) -> str:
    attrs, (channels, _, *sides) = node.attrs, node.inputs[-1].shape
    settings = {"stride": attrs["strides"], "dilation": attrs["dilation"], "group": attrs["groups"]}
    padding = sum(attrs["padding"], ())
    return primitive(kind, channels, (*sides,), pad_mode="pad", pad=padding, **settings, **more)


def _conv_input_grad(call: Calls, node: Node, dy: Name, _x: Name, kernel: Name) -> Name:
    return call(_convolution("ops.Conv2DTranspose", node), dy, kernel, node.shape)


def _conv_kernel_grad(call: Calls, node: Node, dy: Name, x: Name, _kernel: Name) -> Name:
    padding = sum(node.attrs["padding"], ())
    gradient = _convolution("gradients.Conv2DBackpropFilter", node, pad_list=padding)
    return call(gradient, dy, x, node.shape)


def _padded(call: Calls, node: Node, x: Name) -> Name:
    """Pads x for max-pooling, which by itself can only pad as TensorFlow's SAME does.

    The fill is the lowest finite number, as CANN takes no infinity.
    """
    edges = sum(node.attrs["padding"][::-1], ())
    lowest = float(jnp.finfo(node.inputs[-1].dtype).min)
    return call("ops.pad", x, edges, "constant", lowest) if any(edges) else x


def _max_pool(call: Calls, node: Node, x: Name) -> Name:
    pool = primitive("ops.MaxPool", node.attrs["window"], node.attrs["strides"])
    return call(pool, _padded(call, node, x))


def _max_pool_grad(call: Calls, node: Node, dy: Name, x: Name) -> Name:
    gradient = primitive("gradients.MaxPoolGrad", node.attrs["window"], node.attrs["strides"])
    padded = _padded(call, node, x)
    dx = call(gradient, padded, _max_pool(call, node, x), dy)
    start = 0, 0, *(before for before, _ in node.attrs["padding"])
    return dx if padded is x else call.sliced(dx, start, map(add, start, node.shape))


def _batch_norm(call: Calls, node: Node, x: Name, scale: Name, bias: Name) -> list[Name]:
    spare = call.spare_statistics(node.inputs[1].size)
    results = call(primitive("ops.BatchNorm", True, node.attrs["epsilon"]), x, scale, bias, *spare)
    return results.items(0, 3, 4)


def _batch_norm_grad(call: Calls, node: Node, *operands: Name) -> list[Name]:
    gradient = primitive("gradients.BatchNormGrad", True, node.attrs["epsilon"])
    results = call(gradient, *operands, operands[-1])  # the last is scratch space for a GPU
    return results.items(0, 1, 2)


def _batch_norm_apply(call: Calls, node: Node, *operands: Name) -> Name:
    return call(primitive("ops.BatchNorm", False, node.attrs["epsilon"]), *operands).item(0)


def _cross_entropy(call: Calls, _node: Node, logits: Name, targets: Name) -> Name:
    # MindSpore's own operator for the two together needs targets that add up to 1.
    products = call("ops.mul", call("ops.log_softmax", logits, -1), targets)
    return call("ops.neg", call("mint.sum", products, -1))


def _cross_entropy_grad(call: Calls, node: Node, dy: Name, logits: Name, targets: Name) -> Name:
    column = call("ops.reshape", call("ops.neg", dy), (*node.shape[:-1], 1))
    operands = call("ops.log_softmax", logits, -1), call("ops.mul", column, targets)
    return call(primitive("gradients.LogSoftmaxGrad", -1), *operands)


def _split(call: Calls, node: Node, x: Name) -> list[Name]:
    def split(x: Name, sizes: tuple[int, ...]) -> list[Name]:
        if len(sizes) > _MOST_SPLIT_RESULTS:
            halves = sizes[: len(sizes) // 2], sizes[len(sizes) // 2 :]
            first, second = map(split, split(x, (*map(sum, halves),)), halves)
            return first + second
        # `mint.split` gives views, whose size the CPU's batch norm mistakes for that of the whole.
        results = call(primitive("aclnn.SplitWithSize"), x, sizes, node.attrs["axis"])
        return results.items(*range(len(sizes)))

    return split(x, node.attrs["sizes"])


def _argmax(call: Calls, node: Node, x: Name) -> Name:
    places = call(primitive("ops.Argmax", node.attrs["axis"]), x)
    return places if node.dtype == "int32" else call.cast(places, node.dtype)


_SAME_NAME = ("neg", "abs", "exp", "log", "sqrt", "tanh", "erf", "floor", "sin", "cos", "select")
_OTHER_NAME = {
    "logistic": "sigmoid",
    "max": "maximum",
    "min": "minimum",
    "eq": "equal",
    "lt": "less",
    "le": "less_equal",
    "and": "logical_and",
    "or": "logical_or",
    "not": "logical_not",
}

CORE: dict[str, Lowering] = {
    **{name: _function(name) for name in (*_SAME_NAME, "add", "sub", "mul", "div", "pow")},
    **{op: _function(name) for op, name in _OTHER_NAME.items()},
    "cast": lambda call, node, x: call.cast(x, node.dtype),
    "reshape": lambda call, node, x: call("ops.reshape", x, node.shape),
    "broadcast": lambda call, node, x: call("ops.broadcast_to", x, node.shape),
    "transpose": lambda call, node, x: call("ops.transpose", x, node.attrs["permutation"]),
    "reverse": lambda call, node, x: call("ops.flip", x, node.attrs["axes"]),
    "slice": lambda call, node, x: call.sliced(
        x, *(node.attrs[key] for key in ("start", "stop", "step"))
    ),
    "concat": lambda call, node, *operands: call("ops.cat", operands, node.attrs["axis"]),
    "reduce_sum": _reduction("ReduceSum"),
    "reduce_max": _reduction("ReduceMax"),
    "matmul": _matmul,
    "conv": lambda call, node, *operands: call(_convolution("ops.Conv2D", node), *operands),
    "take": lambda call, _node, indices, x: call("ops.gather", x, indices, 0),
    # This is deprecated, but so are the scatters, and the other candidates are due to change.
    "segment_sum": lambda call, node, indices, x: call(
        "ops.unsorted_segment_sum", x, indices, node.shape[0]
    ),
    "all_reduce": lambda call, _node, x: call(primitive("ops.AllReduce"), x),
}

PORTABLE: dict[str, Lowering] = CORE | {
    **attention.FROM_PRODUCTS,
    "conv_input_grad": _conv_input_grad,
    "conv_kernel_grad": _conv_kernel_grad,
    "max_pool": _max_pool,
    "max_pool_grad": _max_pool_grad,
    "batch_norm": _batch_norm,
    "batch_norm_grad": _batch_norm_grad,
    "batch_norm_apply": _batch_norm_apply,
    "relu": _function("relu"),
    "relu_grad": lambda call, _node, dy, y: call(primitive("gradients.ReluGrad"), dy, y),
    "softmax_cross_entropy": _cross_entropy,
    "softmax_cross_entropy_grad": _cross_entropy_grad,
    "embedding": lambda call, _node, table, indices: call("ops.gather", table, indices, 0),
    "embedding_grad": lambda call, node, dy, indices: call(
        "ops.unsorted_segment_sum", dy, indices, node.attrs["rows"]
    ),
    "rsqrt": _function("rsqrt"),
    "argmax": _argmax,
    "cumsum": lambda call, node, x: call("ops.cumsum", x, node.attrs["axis"]),
    "split": _split,
    "all_gather": lambda call, _node, x: call(primitive("ops.AllGather"), x),
}
