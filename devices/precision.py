"""What `train.precision` means to JAX."""

from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp

from ropeway.ranges import Precision

DTYPES: dict[Precision, Any] = {
    "fp32": jnp.float32,
    "tf32": jnp.float32,
    "bf16": jnp.bfloat16,
    "fp16": jnp.float16,
}
_PRODUCTS = {"fp32": "highest", "tf32": "tensorfloat32"}


def matmul_precision(precision: Precision) -> AbstractContextManager[Any]:
    """Returns a context in which `fp32` matrix products use all the bits of float32.

    By default, GPUs and TPUs multiply float32 with fewer bits. `tf32` allows that in
    products and convolutions, down to the 10 bits of an NVIDIA card's TensorFloat-32.
    """
    return jax.default_matmul_precision(_PRODUCTS.get(precision, "default"))
