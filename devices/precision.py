"""What `train.precision` means to JAX."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.typing import DTypeLike

from ropeway.devices.jaxprs import Producers, as_call, aval_of, rewritten
from ropeway.devices.target import Tree
from ropeway.ranges import Precision

DTYPES: dict[Precision, DTypeLike] = {
    "fp32": jnp.float32,
    "tf32": jnp.float32,
    "bf16": jnp.bfloat16,
    "fp16": jnp.float16,
}
_MATMUL_PRECISIONS = {"fp32": "highest", "tf32": "tensorfloat32"}


def matmul_precision(precision: Precision) -> AbstractContextManager[object]:
    """Returns a context in which `fp32` matrix products use all the bits of float32.

    By default, GPUs and TPUs multiply float32 with fewer bits. `tf32` allows that in
    products and convolutions, down to the 10 bits of an NVIDIA card's TensorFloat-32.
    """
    return jax.default_matmul_precision(_MATMUL_PRECISIONS.get(precision, "default"))


def on_any_device(forward: Callable[[], Tree], precision: Precision) -> Tree:
    """Computes `forward()` without the algorithm for fp16 products that only GPUs have.

    `jax.nn.dot_product_attention` asks for that algorithm. Dropping it is safe, because the types
    of a product's operands and result say the same.
    """

    def plain(equation: core.JaxprEqn, _producers: Producers) -> core.JaxprEqn | None:
        if equation.params.get("precision") != jax.lax.DotAlgorithmPreset.F16_F16_F32:
            return None
        return equation.replace(params=equation.params | {"precision": None})

    return rewritten(forward, plain) if precision == "fp16" else forward()


def with_wide_sums(backward: Callable[[], Tree], precision: Precision) -> Tree:
    """Computes `backward()` with float32 for the sums that are the gradients of a bias or a lookup.

    JAX would add in half precision, where a sum stops growing after 256 equal terms.
    """
    return backward() if DTYPES[precision] == jnp.float32 else rewritten(backward, _wide_sum)


def _wide_sum(equation: core.JaxprEqn, _producers: Producers) -> core.JaxprEqn | None:
    params = equation.params
    if equation.primitive not in (jax.lax.reduce_sum_p, jax.lax.scatter_add_p):
        return None
    if (dtype := aval_of(equation.invars[0]).dtype) not in (jnp.bfloat16, jnp.float16):
        return None

    def wide(x: jax.Array, *scattered: jax.Array) -> jax.Array:
        x = x.astype(jnp.float32)
        if not scattered:
            return x.sum(params["axes"]).astype(dtype)
        places, terms = scattered[0], scattered[1].astype(jnp.float32)
        numbers, mode = params["dimension_numbers"], params["mode"]
        return jax.lax.scatter_add(x, places, terms, numbers, mode=mode).astype(dtype)

    return as_call(wide, equation.invars, equation)
