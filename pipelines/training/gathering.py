"""`ropeway.gather`, by which a loss sees the examples on the other devices."""

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from ropeway.devices.replicas import AXIS
from ropeway.devices.target import Tree

GATHERED = "gathered"  # marks its results in a jaxpr, on any number of devices
# Whether the batch that is being traced is divided among replicas. A user's own `jax.jit` traces
# again when it changes.
is_divided = jax.make_user_context(False)
_HALF = 2**16


def gather(x: Tree) -> Tree:
    """Returns the rows of the whole batch, in a task's `losses` or in a layer.

    With several devices, each sees only its own rows of a batch. A loss that compares examples with
    each other gathers them first, and is then written as for one device. Its entries may have a
    number for each example of the whole batch. Gradients flow back to every device's rows.

    Args:
        x: An array [rows, ...], or a tuple or dict of such arrays.

    Example:
        >>> def losses(model, batch):
        ...     points = ropeway.gather(model(batch["inputs"]))
        ...     return {"loss": (points @ points.T).mean(axis=1)}
        >>> losses(lambda x: x, {"inputs": jnp.eye(2)})["loss"].tolist()
        [0.5, 0.5]
    """
    return jax.tree.map(lambda rows: checkpoint_name(_gathered(jnp.asarray(rows)), GATHERED), x)


def _gathered(rows: jax.Array) -> jax.Array:
    if not is_divided.value:
        return rows
    if rows.dtype == jnp.bool_:
        return _gathered(rows.astype(jnp.float32)) > 0
    if rows.dtype in (jnp.int32, jnp.uint8):  # every back end can exchange floats
        high = (rows.astype(jnp.float32) / _HALF).astype(jnp.int32)
        halves = high, rows.astype(jnp.int32) - high * _HALF
        high, low = (_gathered(x.astype(jnp.float32)) for x in halves)
        return (high.astype(jnp.int32) * _HALF + low.astype(jnp.int32)).astype(rows.dtype)
    return jax.lax.all_gather(rows, AXIS, tiled=True)
