"""The preferred form of each operator on a card: the "aclnn" kernels that CANN ships compiled.

CANN compiles the portable forms at first use, once for each shape. The aclnn operators have no
kernels for the CPU, so no rehearsal runs them. `kernels` checks each on the card before it is used.
"""

from ropeway.devices.ascend import attention
from ropeway.devices.ascend.source import Calls, Lowering, Name, dtype, primitive
from ropeway.devices.graph.ir import Node
from ropeway.devices.graph.pooling import rounds_up

_TINY = 1e-6  # added to a variance before its root is inverted


def _aclnn(call: Calls, kind: str, *arguments: object) -> Name:
    return call(primitive(f"aclnn.{kind}"), *arguments)


def _convolution_operands(call: Calls, node: Node, x: Name, kernel: Name) -> tuple[object, ...]:
    """Returns the arguments of aclnn's convolution, padding x first where the two sides differ."""
    attrs, ((top, bottom), (left, right)) = node.attrs, node.attrs["padding"]
    rows, columns = min(top, bottom), min(left, right)
    if any(extra := (left - columns, right - columns, top - rows, bottom - rows)):
        x = _aclnn(call, "ConstantPadND", x, extra, 0.0)
    settings = attrs["strides"], (rows, columns), attrs["dilation"], False, (0, 0), attrs["groups"]
    return x, kernel, None, *settings


def _conv(call: Calls, node: Node, x: Name, kernel: Name) -> Name:
    return _aclnn(call, "Convolution", *_convolution_operands(call, node, x, kernel))


def _conv_input_grad(call: Calls, node: Node, dy: Name, x: Name, kernel: Name) -> Name:
    operands = _convolution_operands(call, node, x, kernel)
    dx = _aclnn(call, "ConvolutionGrad", dy, *operands, (1, 0, 0)).item(0)
    for axis, (before, after) in enumerate(node.attrs["padding"], 2):
        if before != after:
            start = max(before - after, 0)
            dx = _aclnn(call, "SliceExt", dx, axis, start, start + node.shape[axis], 1)
    return dx


def _conv_kernel_grad(call: Calls, node: Node, dy: Name, x: Name, kernel: Name) -> Name:
    operands = _convolution_operands(call, node, x, kernel)
    return _aclnn(call, "ConvolutionGrad", dy, *operands, (0, 1, 0)).item(1)


def _pooling(node: Node) -> tuple[object, ...]:
    """Returns the window, the strides, the padding of both sides, and whether sizes round up."""
    window, strides, padding = (node.attrs[key] for key in ("window", "strides", "padding"))
    is_up = rounds_up(node.inputs[-1].shape[2:], window, strides, padding)
    return window, strides, tuple(before for before, _ in padding), is_up


def _max_pooling(kind: str, node: Node) -> str:
    *sizes, is_up = _pooling(node)
    return primitive(f"aclnn.{kind}", *sizes, (1, 1), is_up)


def _max_pool(call: Calls, node: Node, x: Name) -> Name:
    return call(_max_pooling("MaxPoolWithMask", node), x).item(0)


def _max_pool_grad(call: Calls, node: Node, dy: Name, x: Name) -> Name:
    mask = call(_max_pooling("MaxPoolWithMask", node), x).item(1)
    return call(_max_pooling("MaxPoolGradWithMask", node), x, dy, mask)


def _without_bf16(form: Lowering) -> Lowering:
    """Runs a form in float32 where MindSpore refuses bfloat16. The widening is exact."""

    def widened(call: Calls, node: Node, *operands: Name) -> Name | list[Name]:
        pairs = zip(operands, node.inputs, strict=True)
        precise = (call.cast(x, "float32") if like.dtype == "bfloat16" else x for x, like in pairs)
        result = form(call, node, *precise)
        return call.cast(result, node.dtype) if node.dtype == "bfloat16" else result

    return widened


def _avg_pooling(kind: str) -> Lowering:
    return lambda call, node, *operands: _aclnn(call, kind, *operands, *_pooling(node), True, None)


def _batch_norm(call: Calls, node: Node, *operands: Name) -> list[Name]:
    # CANN's documents say that the third result is the variance up to the Atlas A3, not on the 950.
    settings = *call.spare_statistics(node.inputs[1].size), True, 0.1, node.attrs["epsilon"]
    return _aclnn(call, "BatchNormExt", *operands, *settings).items(0, 1, 2)


def _batch_norm_apply(call: Calls, node: Node, *operands: Name) -> Name:
    return _aclnn(call, "BatchNormExt", *operands, False, 0.1, node.attrs["epsilon"]).item(0)


def _batch_moments(call: Calls, _node: Node, x: Name) -> list[Name]:
    mean, inverse_std = _aclnn(call, "BatchNormStats", x, _TINY).items(0, 1)
    shifted = call("ops.pow", inverse_std, call.tensor(-2, "float32"))
    return [mean, call("ops.sub", shifted, call.tensor(_TINY, "float32"))]


def _sums(call: Calls, dy: Name, x: Name, scale: Name, *statistics: Name) -> Name:
    """Calls the kernel that gives the two sums, and then the scale's and the bias's gradients."""
    return _aclnn(call, "BatchNormReduceGrad", dy, x, *statistics, scale, True, True, True)


def _input_grad(call: Calls, count: int, dy: Name, x: Name, scale: Name, *rest: Name) -> Name:
    mean, inverse_std, *sums = rest
    counts = call.tensor([count], "float32")
    return _aclnn(call, "BatchNormElemtGrad", dy, x, mean, inverse_std, scale, *sums, counts)


def _batch_norm_grad(call: Calls, node: Node, *operands: Name) -> list[Name]:
    # BatchNormGradExt would be one call, but `ms.jit` passes its arguments in the wrong order.
    *others, variance = operands
    shifted = call("ops.add", variance, call.tensor(node.attrs["epsilon"], "float32"))
    operands = *others, call("ops.rsqrt", shifted)
    sums, count = _sums(call, *operands), node.inputs[0].size // node.inputs[2].size
    return [_input_grad(call, count, *operands, *sums.items(0, 1)), *sums.items(2, 3)]


def _layer_norm_results(call: Calls, node: Node, x: Name, scale: Name, bias: Name) -> Name:
    features = node.inputs[-1].shape
    return _aclnn(call, "LayerNormExt", x, features, scale, bias, node.attrs["epsilon"])


def _layer_norm_grad(call: Calls, node: Node, dy: Name, x: Name, *weights: Name) -> list[Name]:
    statistics = _layer_norm_results(call, node, x, *weights).items(1, 2)
    operands = dy, x, node.inputs[-1].shape, *statistics, *weights
    return _aclnn(call, "LayerNormGradExt", *operands, (1, 1, 1)).items(0, 1, 2)


def _rms_norm_results(call: Calls, node: Node, x: Name, scale: Name) -> Name:
    return call(primitive("aclnn.RmsNorm", node.attrs["epsilon"]), x, scale)


def _rms_norm_grad(call: Calls, node: Node, dy: Name, x: Name, scale: Name) -> list[Name]:
    inverse_rms = _rms_norm_results(call, node, x, scale).item(1)
    return _aclnn(call, "RmsNormGrad", dy, x, inverse_rms, scale).items(0, 1)


def _slice(call: Calls, node: Node, x: Name) -> Name:
    bounds = zip(*(node.attrs[key] for key in ("start", "stop", "step")), strict=True)
    for axis, each in enumerate(bounds):
        if node.shape[axis] != node.inputs[0].shape[axis]:
            x = _aclnn(call, "SliceExt", x, axis, *each)
    return x


def _reduce_sum(call: Calls, node: Node, x: Name) -> Name:
    return _aclnn(call, "SumExt", x, node.attrs["axes"], False, dtype(node.dtype))


def _rows(call: Calls, node: Node, table: Name, indices: Name) -> Name:
    rows = _aclnn(call, "IndexSelect", table, 0, call("ops.reshape", indices, (-1,)))
    return call("ops.reshape", rows, node.shape)


def _segment_sum(call: Calls, node: Node, indices: Name, x: Name) -> Name:
    zeros = call("mint.zeros", node.shape, Name(f"dtype={dtype(node.dtype)}"))
    return call("mint.index_add", zeros, 0, indices, x)


def _embedding_grad(call: Calls, node: Node, dy: Name, indices: Name) -> Name:
    rows = call("ops.reshape", dy, (-1, node.shape[1])), call("ops.reshape", indices, (-1,))
    return _aclnn(call, "EmbeddingDenseBackward", *rows, node.attrs["rows"], None, False)


COMPILED: dict[str, Lowering] = {
    "conv": _conv,
    "conv_input_grad": _conv_input_grad,
    "conv_kernel_grad": _conv_kernel_grad,
    "max_pool": _without_bf16(_max_pool),
    "max_pool_grad": _without_bf16(_max_pool_grad),
    "avg_pool": _avg_pooling("AvgPool2D"),
    "avg_pool_grad": _avg_pooling("AvgPool2DGrad"),
    "batch_norm": _batch_norm,
    "batch_norm_grad": _batch_norm_grad,
    "batch_norm_apply": _batch_norm_apply,
    "batch_moments": _without_bf16(_batch_moments),
    "batch_norm_sums": lambda call, _node, *operands: _sums(call, *operands).items(0, 1),
    "batch_norm_input_grad": lambda call, node, *xs: _input_grad(call, node.attrs["count"], *xs),
    "layer_norm": lambda call, node, *operands: _layer_norm_results(call, node, *operands).item(0),
    "layer_norm_grad": _layer_norm_grad,
    "rms_norm": lambda call, node, *operands: _rms_norm_results(call, node, *operands).item(0),
    "rms_norm_grad": _rms_norm_grad,
    **attention.FUSED,
    # Only for a card. On a CPU, MindSpore keeps every value of a step, so recomputing costs memory.
    "after": lambda call, _node, *operands: call(primitive("ops.Depend"), *operands),
    "relu6": lambda call, _node, x: _aclnn(call, "Hardtanh", x, 0.0, 6.0),
    "relu6_grad": lambda call, _node, dy, y: _aclnn(call, "HardtanhGrad", dy, y, 0.0, 6.0),
    "embedding": _rows,
    "embedding_grad": _embedding_grad,
    "argmax": lambda call, node, x: call.cast(
        call("mint.argmax", x, node.attrs["axis"]), node.dtype
    ),
    "cumsum": lambda call, node, x: call("mint.cumsum", x, node.attrs["axis"]),
    "slice": _slice,
    "reduce_sum": _reduce_sum,
    "take": lambda call, node, indices, x: _rows(call, node, x, indices),
    "segment_sum": _segment_sum,
    # This comes from HCCL. One card cannot check it, so the operator suite does.
    "reduce_scatter": lambda call, _node, x: call(primitive("ops.ReduceScatter"), x),
}
