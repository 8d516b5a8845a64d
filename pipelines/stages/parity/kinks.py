"""Keeping the ReLUs that rounding flips out of a deep model's gradients.

Rounding grows from layer to layer, until so many inputs lie on the other side of a kink that the
gradients of two sound devices differ by some percent. So on both sides, the gradient is faded to
zero towards each kink. The values stay as they are, and each device still runs its own ReLU.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend import core

from ropeway.devices.jaxprs import Makers, as_call, is_call_of, rewritten
from ropeway.devices.target import Rewrite

_KINKS = (jax.nn.relu, (0,)), (jax.nn.relu6, (0, 6))
_WIDTH = 0.01  # far above the rounding, and within it lie under 1% of normalised values


def with_faded_kinks(rewrite: Rewrite) -> Rewrite:
    """Returns a rewrite that fades the gradients at the kinks, and then does the device's own."""
    return lambda forward: rewrite(lambda: rewritten(forward, _replacement))


def _replacement(equation: core.JaxprEqn, _makers: Makers) -> core.JaxprEqn | None:
    for activation, kinks in _KINKS:
        if is_call_of(activation, equation):
            return as_call(_faded(activation, kinks), equation.invars, equation)
    return None


def _faded(
    activation: Callable[..., jax.Array], kinks: tuple[int, ...]
) -> Callable[..., jax.Array]:
    def faded(x: jax.Array) -> jax.Array:
        value = jax.lax.stop_gradient(x)
        distance = jnp.minimum(abs(value - kinks[0]), abs(value - kinks[-1]))
        return activation(value + jnp.minimum(distance / _WIDTH, 1) * (x - value))

    return faded
