"""The table of PyTorch's operators in JAX. Each takes the arguments of its schema in PyTorch.

PyTorch decomposes most other operators into these when a module is exported.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ropeway.models.pytorch import sequences, windows
from ropeway.models.pytorch.layout import (
    ChannelsLast,
    along_axis,
    channels_first,
    channels_last,
    elementwise,
    in_order,
    permute,
    plain,
)

Table = dict[str, Callable[..., Any]]


class Draw(Protocol):
    """Returns what `sample(key, shape)` gives for this piece of the batch."""

    def __call__(self, sample: Callable[..., Array], shape: Sequence[int]) -> Array: ...


def _table(adapt: Callable[..., Any], entries: Table) -> Table:
    """Adapts each entry, and lists it under each of its names. A bare one is `.default`."""
    return {
        name if "." in name else f"{name}.default": adapt(function)
        for names, function in entries.items()
        for name in names.split()
    }


def _clamp(x: Array, low: Any = None, high: Any = None) -> Array:
    # At a bound, jnp.clip would pass half of the gradient, and PyTorch passes all of it.
    x = x if low is None else jnp.where(x < low, low, x)
    return x if high is None else jnp.where(x > high, high, x)


def _divide(x: Any, y: Any, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "floor":
        return jnp.floor_divide(x, y)
    return jnp.trunc(x / y).astype(jnp.result_type(x, y)) if rounding_mode else x / y


def _power(x: Any, exponent: Any) -> Array:
    is_whole = isinstance(exponent, float) and exponent.is_integer() and x.dtype.kind not in "biu"
    return x ** (int(exponent) if is_whole else exponent)


def _elu(x: Array, alpha: float, scale: float, input_scale: float) -> Array:
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(input_scale * jnp.where(x > 0, 0, x)))


def _filled(shape: Sequence[int], value: Any, dtype: Any = None) -> Array:
    return jnp.full(shape, value, dtype or np.dtype(jnp.result_type(value)))


_SAME_NAME = "exp expm1 log log1p log2 log10 sqrt sin cos tan sinh cosh tanh asin acos atan atan2"
_ELEMENTWISE = _table(
    elementwise,
    {name: getattr(jnp, name) for name in _SAME_NAME.split()}
    | {name: getattr(jnp, name) for name in ("floor", "ceil", "round", "trunc", "sign")}
    | {name: getattr(jnp, name) for name in ("isnan", "isinf", "maximum", "minimum", "reciprocal")}
    | {f"logical_{x}": getattr(jnp, f"logical_{x}") for x in ("and", "or", "xor", "not")}
    | {
        f"{name}.Tensor {name}.Scalar": getattr(operator, name)
        for name in ("eq", "ne", "lt", "le", "gt", "ge", "mul")
    }
    | {
        "clone alias lift_fresh_copy": lambda x: x,
        "stop_gradient": lax.stop_gradient,
        "_to_copy": lambda x, dtype=None: jnp.asarray(x, dtype),
        "copy": lambda x, y, _: jnp.broadcast_to(y, x.shape).astype(x.dtype),
        "full_like": lambda x, value, dtype=None: jnp.full_like(x, value, dtype),
        "empty_like": jnp.zeros_like,
        "neg": operator.neg,
        "abs": lambda x: x * jnp.sign(x),  # whose gradient at 0 is 0, as in PyTorch
        "rsqrt": lambda x: lax.rsqrt(x * 1.0 if x.dtype.kind in "biu" else x),
        "erf": lax.erf,
        "add.Tensor add.Scalar": lambda x, y, alpha=1: x + (y if alpha == 1 else alpha * y),
        "sub.Tensor sub.Scalar": lambda x, y, alpha=1: x - (y if alpha == 1 else alpha * y),
        "div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode": _divide,
        "remainder.Tensor remainder.Scalar": jnp.remainder,
        "fmod.Tensor fmod.Scalar": jnp.fmod,
        "pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar": _power,
        "bitwise_not": operator.invert,
        "bitwise_and.Tensor bitwise_and.Scalar": operator.and_,
        "bitwise_or.Tensor bitwise_or.Scalar": operator.or_,
        "bitwise_xor.Tensor bitwise_xor.Scalar": operator.xor,
        "where.self": jnp.where,
        "clamp clamp.Tensor": _clamp,
        "hardtanh": lambda x, *ends: jax.nn.relu6(x) if ends == (0, 6) else _clamp(x, *ends),
        "relu": jax.nn.relu,
        "relu6": jax.nn.relu6,
        "leaky_relu": lambda x, slope: jnp.where(x > 0, x, slope * x),
        "elu": _elu,
        "gelu": lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh"),
        "sigmoid": jax.nn.sigmoid,
        "silu": jax.nn.silu,
        "softplus": lambda x, beta, _: jax.nn.softplus(beta * x) / beta,
        "hardsigmoid": jax.nn.hard_sigmoid,
        "hardswish": jax.nn.hard_swish,
    },
)


def _reduction(function: Callable[..., Array]) -> Callable[..., Any]:
    """Adapts a reduction with NumPy's `axis` and `keepdims`."""
    keeping = along_axis(partial(function, keepdims=True))

    def call(x: Any, axes: Any = None, keepdim: bool = False, **options: Any) -> Any:
        axes = tuple(jax.tree.leaves(axes) or range(len(x.shape)))
        y = keeping(x, axes, **options)
        return y if keepdim else jnp.squeeze(plain(y), axes)

    return call


def _variance(x: Array, axes: Any, keepdims: bool, correction: float | None = None) -> Array:
    return jnp.var(x, axes, keepdims=keepdims, ddof=1 if correction is None else correction)  # type: ignore[arg-type]


def _norm(x: Any, order: float, axes: Any, keepdim: bool, dtype: Any = None) -> Any:
    def norm(x: Array, axes: Any, keepdims: bool) -> Array:
        if math.isinf(order):
            return (jnp.max if order > 0 else jnp.min)(abs(x), axes, keepdims=keepdims)
        total = _power(x if order == 2 else x * jnp.sign(x), order).sum(axes, keepdims=keepdims)
        # The root's slope at 0 is infinite, where PyTorch gives the norm a gradient of 0.
        return jnp.where(total > 0, jnp.where(total > 0, total, 1) ** (1 / order), 0)

    return _reduction(norm)(x, axes, keepdim)


def _with_index(value: Any, index: Any, x: Array, axis: int, keepdim: bool) -> tuple[Array, Array]:
    return value(x, axis, keepdims=keepdim), index(x, axis, keepdims=keepdim)


def _top(x: Array, count: int | None, axis: int, largest: bool, *_: Any) -> tuple[Array, Array]:
    order = _slice(jnp.argsort(x, axis, descending=largest), axis, 0, count)
    return jnp.take_along_axis(x, order, axis), order


_REDUCTIONS = _table(
    _reduction,
    {
        "sum sum.dim_IntList": jnp.sum,
        "mean mean.dim": jnp.mean,
        "prod prod.dim_int": jnp.prod,
        "amax max": jnp.max,
        "amin min": jnp.min,
        "any any.dim any.dims": jnp.any,
        "all all.dim all.dims": jnp.all,
        "var.correction": _variance,
    },
)


def _slice(x: Array, axis: int, start: int | None, end: int | None, step: int = 1) -> Array:
    start, end, step = slice(start, end, step).indices(x.shape[axis])
    if (start, end, step) == (0, x.shape[axis], 1):
        return x
    return lax.slice_in_dim(x, start, max(start, end), step, axis % x.ndim)


def _at(axis: int, rank: int, index: Any) -> tuple[Any, ...]:
    return (slice(None),) * (axis % rank) + (index,)


def _with_slice(x: Array, new: Array, axis: int, start: Any, end: Any, step: int) -> Array:
    if step != 1:
        return x.at[_at(axis, x.ndim, slice(start, end, step))].set(new)
    start, end, _ = slice(start, end).indices(x.shape[axis])
    parts = _slice(x, axis, 0, start), new.astype(x.dtype), _slice(x, axis, max(start, end), None)
    return jnp.concatenate(parts, axis)


def _indices(indices: Sequence[Array | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _range(start: Any, end: Any, step: Any, dtype: Any = None) -> Any:
    are_whole = np.dtype(dtype or type(start + end + step)).kind == "i"
    return (
        np.arange(start, end, step, dtype=np.int32)
        if are_whole
        else jnp.arange(start, end, step, dtype)
    )


def _index(x: Array, indices: Sequence[Any]) -> Array:
    """Indexes a tensor. Numbering the examples moves none of them, which a gather would hide."""
    x, sides = jnp.asarray(x), x.shape[: len(indices)]
    if all(isinstance(index, np.ndarray) for index in indices):
        places = np.ravel_multi_index(indices, sides, "wrap")
        if np.array_equal(places.ravel(), np.arange(math.prod(sides))):
            return x.reshape(places.shape + x.shape[len(indices) :])
    rows, *others = indices
    is_each_row = isinstance(rows, np.ndarray) and np.array_equal(rows, np.arange(len(x)))
    if is_each_row and len(others) == 1 and getattr(others[0], "shape", ()) == rows.shape:
        is_chosen = others[0][:, None] % sides[1] == np.arange(sides[1])
        return jnp.where(jnp.expand_dims(is_chosen, range(2, x.ndim)), x, 0).sum(1).astype(x.dtype)
    return x[_indices(indices)]


def _with_indices(x: Array, indices: Sequence[Any], new: Array, adds: bool) -> Array:
    if (mask := indices[-1]).dtype == bool and not (new.ndim or any(indices[:-1])):
        after = x.ndim - len(indices) + 1 - mask.ndim
        return jnp.where(mask.reshape(mask.shape + (1,) * after), x + new if adds else new, x)
    at = x.at[_indices(indices)]
    return at.add(new) if adds else at.set(new)


def _scatter(method: str, x: Array, axis: int, index: Array, new: Any) -> Array:
    places: list[Any] = [*np.indices(index.shape, sparse=True)]
    places[axis] = index
    new = new[*map(slice, index.shape)] if getattr(new, "ndim", 0) else new
    return getattr(x.at[*places], method)(new)


def _gather(x: Array, axis: int, index: Array, sparse_grad: bool = False) -> Array:
    others = [slice(None if n == axis % x.ndim else size) for n, size in enumerate(index.shape)]
    return jnp.take_along_axis(x[*others], index, axis, mode="clip")


def _embedding(table: Array, ids: Array, padding_id: int, *_: Any) -> Array:
    rows = jnp.take(table, ids, axis=0)
    if padding_id < 0:
        return rows
    return jnp.where((ids == padding_id)[..., None], lax.stop_gradient(rows), rows)


def _expand(x: Array, shape: Sequence[int], implicit: bool = False) -> Array:
    own = (1,) * (len(shape) - x.ndim) + x.shape
    return jnp.broadcast_to(
        x, [old if new == -1 else new for old, new in zip(own, shape, strict=True)]
    )


def _squeeze(x: Array, axes: Any) -> Array:
    return x.squeeze([axis for axis in jax.tree.leaves(axes) if x.ndim and x.shape[axis] == 1])


def _pad(x: Any, widths: Sequence[int], value: float) -> Any:
    """Pads, or cuts for a negative width. PyTorch lists the last axis first."""
    edges = [(*pair, 0) for pair in zip(widths[::2], widths[1::2], strict=True)]
    edges = [(0, 0, 0)] * (len(x.shape) - len(edges)) + edges[::-1]
    if isinstance(x, ChannelsLast):
        return ChannelsLast(
            lax.pad(x.held, x.held.dtype.type(value), [edges[0], *edges[2:], edges[1]])
        )
    return lax.pad(x, np.array(value, x.dtype), edges)


def _join(parts: Sequence[Array], axis: int) -> Array:
    return jnp.concatenate([x for x in parts if x.shape != (0,)] or parts, axis)


def _unfold(x: Array, axis: int, size: int, step: int) -> Array:
    starts = np.arange(0, x.shape[axis] - size + 1, step)
    return jnp.moveaxis(jnp.take(x, starts[:, None] + np.arange(size), axis), axis % x.ndim + 1, -1)


def _linear(x: Array, weight: Array, bias: Array | None) -> Array:
    return x @ weight.T if bias is None else x @ weight.T + bias


def _normalised(x: Array, axes: Any, epsilon: float, *, centres: bool = True) -> Array:
    precise = x.astype(jnp.float32)
    precise -= precise.mean(axes, keepdims=True) if centres else 0
    squares = (precise * precise).mean(axes, keepdims=True)
    return (precise * lax.rsqrt(squares + epsilon)).astype(x.dtype)


def _affine(x: Array, scale: Array | None, bias: Array | None = None) -> Array:
    x = x if scale is None else x * scale
    return x if bias is None else x + bias


def _layer_norm(x: Array, shape: Any, scale: Any, bias: Any, epsilon: float, _: bool) -> Array:
    return _affine(_normalised(x, range(-len(shape), 0), epsilon), scale, bias)


def _rms_norm(x: Array, shape: Any, scale: Any, epsilon: float | None) -> Array:
    epsilon = float(np.finfo(np.float32).eps) if epsilon is None else epsilon
    return _affine(_normalised(x, range(-len(shape), 0), epsilon, centres=False), scale)


def _group_norm(x: Any, groups: int, scale: Any, bias: Any, epsilon: float, _: bool) -> Any:
    x = channels_last(x)
    y = _normalised(x.reshape(len(x), -1, groups, x.shape[-1] // groups), (1, 3), epsilon)
    return channels_first(_affine(y.reshape(x.shape), scale, bias))


def _batch_norm(x: Any, scale: Any, bias: Any, _: bool, __: float, epsilon: float) -> tuple[Any]:
    """Computes a batch norm that keeps no statistics, as instance norm does too."""
    x = channels_last(x)
    return (channels_first(_affine(_normalised(x, range(x.ndim - 1), epsilon), scale, bias)),)


def _fixed_batch_norm(x: Any, scale: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Any:
    y = (channels_last(x) - mean) * lax.rsqrt(variance + rest[-1])
    return (channels_first(_affine(y, scale, bias)),)


_IN_ORDER = _table(
    in_order,
    {
        "view _unsafe_view": lambda x, shape: x.reshape(shape),
        "unsqueeze": lambda x, axis: x[_at(axis, x.ndim + 1, None)],
        "squeeze.dim squeeze.dims": _squeeze,
        "expand": _expand,
        "repeat": jnp.tile,
        "flip": jnp.flip,
        "roll": lambda x, shifts, axes: jnp.roll(x, shifts, axes or None),
        "diagonal": jnp.diagonal,
        "unfold": _unfold,
        "select.int": lambda x, axis, index: lax.index_in_dim(x, index, axis % x.ndim, False),
        "slice_scatter": _with_slice,
        "select_scatter": lambda x, new, axis, index: _with_slice(
            x, jnp.expand_dims(new, axis), axis, index, index + 1 or None, 1
        ),
        "index.Tensor": _index,
        "index_put": _with_indices,
        "index_select": lambda x, axis, index: jnp.take(x, index.reshape(-1), axis),
        "gather": _gather,
        "scatter.src scatter.value": partial(_scatter, "set"),
        "scatter_add": partial(_scatter, "add"),
        "embedding": _embedding,
        "full": _filled,
        "scalar_tensor": partial(_filled, ()),
        "empty.memory_format": lambda shape, dtype="float32": jnp.zeros(shape, dtype),
        "empty_permuted empty_strided": lambda shape, _, dtype="float32": jnp.zeros(shape, dtype),
        "arange.start_step": _range,
        "cumsum": jnp.cumsum,
        "argmax": lambda x, axis, keepdim: jnp.argmax(x, axis, keepdims=keepdim),
        "argmin": lambda x, axis, keepdim: jnp.argmin(x, axis, keepdims=keepdim),
        "max.dim": partial(_with_index, jnp.max, jnp.argmax),
        "min.dim": partial(_with_index, jnp.min, jnp.argmin),
        "topk": _top,
        "sort": lambda x, axis, descending: _top(x, None, axis, descending),
        "_softmax": lambda x, axis, _: jax.nn.softmax(x, axis),
        "_log_softmax": lambda x, axis, _: jax.nn.log_softmax(x, axis),
        "linear": _linear,
        "matmul mm bmm": jnp.matmul,
        "addmm": lambda bias, x, y, beta=1, alpha=1: beta * bias + alpha * (x @ y),
        "einsum": lambda equation, operands, path=None: jnp.einsum(equation, *operands),
        "layer_norm": _layer_norm,
        "rms_norm": _rms_norm,
    },
)


def _pooling(count: int) -> Table:
    """Returns the operators on a tensor's last axes. None stands for indices, which are absent."""
    on_axes = partial(windows.on_last_axes, count=count)
    largest, adaptive = on_axes(windows.max_pool), partial(windows.adaptive_pool, jnp.max)
    linear = ("linear", "bilinear", "trilinear")[count - 1]
    return {
        f"max_pool{count}d": largest,
        f"avg_pool{count}d": on_axes(windows.avg_pool),
        f"adaptive_avg_pool{count}d": on_axes(partial(windows.adaptive_pool, jnp.mean)),
        f"adaptive_max_pool{count}d": lambda *given: (on_axes(adaptive)(*given), None),
        f"upsample_{linear}{count}d.vec": on_axes(partial(windows.resize, "linear")),
        f"upsample_nearest{count}d.vec": on_axes(
            lambda x, sides, factors: windows.resize("nearest", x, sides, False, factors)
        ),
    }


_ANY_LAYOUT = _table(
    lambda function: function,
    _pooling(1)
    | _pooling(2)
    | _pooling(3)
    | {
        "python.getitem": operator.getitem,
        "permute": permute,
        "slice.Tensor": along_axis(_slice),
        "cat": along_axis(_join),
        "split_with_sizes": along_axis(
            lambda x, sizes, axis: tuple(jnp.split(x, np.cumsum(sizes)[:-1], axis)), position=2
        ),
        "constant_pad_nd": _pad,
        "linalg_vector_norm": _norm,
        "convolution": windows.convolution,
        "upsample_bicubic2d.vec": windows.on_last_axes(partial(windows.resize, "cubic"), 2),
        "_upsample_bicubic2d_aa": windows.on_last_axes(partial(windows.smooth_resize, "cubic"), 2),
        "_upsample_bilinear2d_aa": windows.on_last_axes(
            partial(windows.smooth_resize, "linear"), 2
        ),
        "group_norm": _group_norm,
        "_native_batch_norm_legit.no_stats": _batch_norm,
        "_native_batch_norm_legit_no_training": _fixed_batch_norm,
    },
)

_OF_SIZES = "add sub mul truediv floordiv mod neg pow eq ne lt le gt ge and_ or_"
SIZE_OPERATORS: Table = {
    f"python.{name}": getattr(operator, name) for name in _OF_SIZES.split()
} | {
    "sym_size.int": lambda x, axis: x.shape[axis],
    "sym_numel.default": lambda x: math.prod(x.shape),
    "python.sym_max": max,
    "python.sym_min": min,
    "python.sym_float": float,
    "python.sym_sum": sum,
    "python.trunc": math.trunc,
    "python.ceil": math.ceil,
    "python.floor": math.floor,
}

# These keep a range of positions in NumPy, so that indexing with it can see what it does.
ON_RANGES = {"unsqueeze.default", "view.default", "slice.Tensor", "add.Tensor", "index.Tensor"}
OPERATORS = _ELEMENTWISE | _REDUCTIONS | _IN_ORDER | _ANY_LAYOUT | SIZE_OPERATORS


def _kept(draw: Draw, shape: Sequence[int], chance: float) -> Array:
    return draw(lambda key, shape: jax.random.bernoulli(key, chance, shape), shape)


def _dropout(draw: Draw, x: Array, rate: float) -> Array:
    if not rate:
        return x
    return x * _kept(draw, x.shape, 1 - rate).astype(x.dtype) * (rate < 1 and 1 / (1 - rate))


def _with_dropout(function: Callable[..., Any], *given: Any) -> Callable[..., Any]:
    return lambda draw, *args, **kwargs: function(*given, partial(_dropout, draw), *args, **kwargs)


# These take a `Draw` before their own arguments.
RANDOM_OPERATORS = _table(
    in_order,
    {
        "native_dropout": lambda draw, x, rate, on: (_dropout(draw, x, rate * (on != 0)), None),
        "bernoulli.p": lambda draw, x, chance: _kept(draw, x.shape, chance).astype(x.dtype),
        "rand": lambda draw, shape, dtype=None: draw(jax.random.uniform, shape),
        "randn": lambda draw, shape, dtype=None: draw(jax.random.normal, shape),
        "uniform": lambda draw, x, low, high: (
            low + (high - low) * draw(jax.random.uniform, x.shape)
        ),
        "normal_functional": lambda draw, x, mean, std: (
            mean + std * draw(jax.random.normal, x.shape)
        ),
        "rand_like": lambda draw, x, dtype=None: draw(jax.random.uniform, x.shape),
        "randn_like": lambda draw, x, dtype=None: draw(jax.random.normal, x.shape),
        "scaled_dot_product_attention": _with_dropout(sequences.attention),
        "lstm.input": _with_dropout(sequences.recurrent, sequences.lstm_cell),
        "gru.input": _with_dropout(sequences.recurrent, sequences.gru_cell),
    },
)
