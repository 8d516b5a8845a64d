"""Keeps the ReLUs that rounding flips from affecting a deep model's gradients.

Rounding grows from layer to layer, until so many inputs lie on the other side of a ReLU's kink that
the gradients of two correct devices differ by a few percent. Both devices therefore fade the
gradient to zero near each kink. The forward values are unchanged, and each device still runs its
own ReLU.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend import core

from ropeway.devices.jaxprs import Producers, as_call, is_call_of, rewritten
from ropeway.devices.target import Rewrite

_KINKS = (jax.nn.relu, (0,)), (jax.nn.relu6, (0, 6))
_WIDTH = 0.01  # far wider than the rounding error, yet it holds under 1% of normalised values


def with_faded_kinks(rewrite: Rewrite) -> Rewrite:
    """Returns a rewrite that fades the gradients at the kinks, and then applies `rewrite`."""
    return lambda forward: rewrite(lambda: rewritten(forward, _replacement))


def _replacement(equation: core.JaxprEqn, _makers: Producers) -> core.JaxprEqn | None:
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
