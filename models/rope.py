"""Rotary position embeddings (RoPE), and the scalings that stretch them over a longer context."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from ropeway.errors import UserError

Scaling = Mapping[str, Any]  # as `rope_scaling` in a config.json of transformers


@dataclass(frozen=True)
class Rope:
    """Rotates feature i of a head with feature i + head_size / 2, by an angle for each position."""

    frequencies: tuple[float, ...]  # in radians for each position
    gain: float = 1.0

    @classmethod
    def of(cls, head_size: int, base: float, scaling: Scaling | None = None) -> Self:
        """Returns the rotation with frequencies that fall from 1 towards 1 / `base`."""
        if head_size % 2:
            raise UserError(
                f"Rotary positions need heads of an even size, and these have {head_size}. "
                "Change model.width, model.heads or model.head_size."
            )
        half = head_size // 2
        frequencies = 1 / np.float32(base) ** (np.arange(half, dtype=np.float32) / half)
        if not scaling:
            return cls(tuple(frequencies.tolist()))
        if (kind := scaling.get("rope_type", "")) not in SCALINGS:
            raise UserError(f"model.rope_scaling needs a rope_type of {', '.join(SCALINGS)}.")
        try:
            slowed, gain = SCALINGS[kind](frequencies, base, scaling)
            scaled = frequencies * (1 - slowed + slowed / scaling["factor"])
        except KeyError as error:
            raise UserError(f"A rope_scaling of {kind} needs {error.args[0]}. Add it.") from None
        return cls(tuple(scaled.tolist()), gain)

    def __call__(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        """[batch, length, heads, head_size] at `positions` [batch, length] -> the same shape"""
        frequencies = np.array(self.frequencies, np.float32)
        angles = positions[..., None, None] * frequencies  # [batch, length, 1, half], in float32
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        if self.gain != 1:
            cos, sin = self.gain * cos, self.gain * sin
        first, second = jnp.split(x, 2, axis=-1)  # each [batch, length, heads, half]
        rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
        return rotated.astype(x.dtype)


# Each scaling returns how far each frequency is slowed by the factor, from 0 to 1, and the gain.


def _linear(frequencies: np.ndarray, base: float, scaling: Scaling) -> tuple[np.ndarray, float]:
    return np.ones_like(frequencies), 1.0


def _llama3(frequencies: np.ndarray, base: float, scaling: Scaling) -> tuple[np.ndarray, float]:
    """Slows the waves that turn seldom within the original context."""
    turns = scaling["original_max_position_embeddings"] * frequencies / math.tau
    return np.interp(turns, [scaling["low_freq_factor"], scaling["high_freq_factor"]], [1, 0]), 1.0


def _yarn(frequencies: np.ndarray, base: float, scaling: Scaling) -> tuple[np.ndarray, float]:
    """Does likewise, blends by a wave's index, and sharpens attention."""
    half, original = len(frequencies), scaling["original_max_position_embeddings"]
    fast, slow = (
        half * math.log(original / (math.tau * turns), base)  # the index of the wave with so many
        for turns in (scaling.get("beta_fast", 32), scaling.get("beta_slow", 1))
    )
    first, last = max(math.floor(fast), 0), min(math.ceil(slow), 2 * half - 1)
    gain = scaling.get("attention_factor", 1 + 0.1 * math.log(max(scaling["factor"], 1)))
    return np.clip((np.arange(half) - first) / (last - first or 1e-3), 0, 1), gain


SCALINGS: dict[str, Callable[[np.ndarray, float, Scaling], tuple[np.ndarray, float]]] = {
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
