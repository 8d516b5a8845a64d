"""What is particular to NVIDIA cards: their driver, their generations and cuDNN's attention."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.extend import core

from ropeway.devices.graph.attention import causality_of, dot_product_attention
from ropeway.devices.jaxprs import Producers, as_call, aval_of, rewritten
from ropeway.devices.target import Tree

ROOT = Path("/")
AMPERE = 8  # the first generation with TensorFloat-32, bf16 and cuDNN's fused attention
_CUDA_13_DRIVER = 580  # the oldest driver that CUDA 13 runs on


def install_command() -> str:
    """Returns the command that installs JAX's CUDA plugin for this machine's driver."""
    file = ROOT / "proc/driver/nvidia/version"
    driver = re.search(r" (\d{3})\.\d+", file.read_text() if file.is_file() else "")
    extra = "cuda12" if driver and int(driver[1]) < _CUDA_13_DRIVER else "cuda"
    return f"pip install -e '.[{extra}]'"


def generation(device: jax.Device) -> int | None:
    """Returns the major compute capability of one of JAX's devices, if it is an NVIDIA card."""
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return int(major) if major.isdecimal() else None


def unused_card_note() -> str:
    """Returns a note for a user whose NVIDIA card JAX has not found, or "" if none is due.

    Call it only when JAX has found nothing but the CPU.
    """
    in_wsl = ROOT / "usr/lib/wsl/lib/libcuda.so"  # WSL has no device files for its cards
    has_card = any((ROOT / "dev").glob("nvidia[0-9]*")) or in_wsl.exists()
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not has_card or is_hidden or os.environ.get("JAX_PLATFORMS") == "cpu":
        return ""
    return (
        "This machine has an NVIDIA card, but JAX has no CUDA plugin that works with it, so this "
        f"runs on the CPU. Run `{install_command()}` in Ropeway's folder, or choose device=cpu."
    )


def with_fused_attention(forward: Callable[[], Tree]) -> Tree:
    """Computes `forward()` with fused half-precision attention, which stores no score matrix."""
    return rewritten(forward, _fused)


def _fused(equation: core.JaxprEqn, _producers: Producers) -> core.JaxprEqn | None:
    # A mask is left to XLA. With cuDNN 9.19 on an H100, a step of packed chats never finished, and
    # a masked gradient can be NaN: pytorch/pytorch#196678.
    if len(equation.invars) != 3 or (causal := causality_of(equation)) is None:
        return None
    fused = functools.partial(_attention, causal=causal)
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in map(aval_of, equation.invars)]
    try:
        # JAX checks the operands again when it differentiates, and more strictly.
        jax.eval_shape(jax.grad(lambda heads: fused(*heads).astype(float).sum()), shapes)
        return as_call(fused, equation.invars, equation)
    except NotImplementedError:  # cuDNN lacks this type or head size on this card
        return None


def _attention(*heads: jax.Array, causal: bool) -> jax.Array:
    """Calls cuDNN, whose gradient JAX refuses at an odd length, such as a ViT's 197 tokens."""
    fused = functools.partial(dot_product_attention, is_causal=causal, implementation="cudnn")
    batch, length = heads[0].shape[:2]
    if length % 2 == 0:
        return fused(*heads)
    padded = (jnp.pad(x, ((0, 0), (0, 1), (0, 0), (0, 0))) for x in heads)
    real_keys = None if causal else jnp.full(batch, length, jnp.int32)  # causality hides the last
    return fused(*padded, key_value_seq_lengths=real_keys)[:, :length]
