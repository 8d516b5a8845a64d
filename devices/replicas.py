"""Data parallelism as a step sees it: one replica among several, on a named axis."""

from dataclasses import dataclass

import jax
from jax.extend import core
from jax.flatten_util import ravel_pytree

from ropeway.devices.target import Tree

AXIS = "replica"
CPU_REPLICAS = 2  # for parallel=data where there are no accelerators to count


@jax.jit  # so that it is one equation, which the neutral graph keeps whole
def mean_over_replicas(*arrays: jax.Array) -> tuple[jax.Array, ...]:
    """Returns each array's mean over the replicas, which they exchange as one vector."""
    vector, unflatten = ravel_pytree(arrays)
    return unflatten(jax.lax.pmean(vector, AXIS))


def is_mean(equation: core.JaxprEqn) -> bool:
    """Returns whether an equation calls `mean_over_replicas`."""
    is_call = equation.primitive.name == "jit"
    return is_call and equation.params["jaxpr"].jaxpr.debug_info.func_filename == __file__


@dataclass(frozen=True)
class Replicas:
    """The division of a global batch into microbatches, and of each among the replicas.

    A piece is one replica's rows of one microbatch.
    """

    count: int
    microbatches: int = 1  # how many there are. They are computed one after the other
    microbatch: int | jax.Array = 0  # the index of the current microbatch
    are_sharded: bool = False  # whether each replica holds only a shard of the state

    @property
    def pieces(self) -> int:
        """The number of pieces in the global batch."""
        return self.microbatches * self.count

    @property
    def piece(self) -> int | jax.Array:
        """The index of this replica's current piece in the global batch."""
        return self.microbatch * self.count + (jax.lax.axis_index(AXIS) if self.axis else 0)

    @property
    def axis(self) -> str | None:
        """The axis name for collectives, or None for one replica, whose step needs none."""
        return AXIS if self.count > 1 else None

    def mean(self, tree: Tree) -> Tree:
        """Returns a tree's mean over the replicas, in one all-reduce to pay the latency once."""
        if not self.axis:
            return tree
        leaves, structure = jax.tree.flatten(tree)
        return jax.tree.unflatten(structure, mean_over_replicas(*leaves))

    def mean_if(self, is_due: jax.Array, tree: Tree) -> Tree:
        """Returns the tree's mean if `is_due`, and otherwise the tree, without an all-reduce."""
        return jax.lax.cond(is_due, self.mean, lambda same: same, tree) if self.axis else tree

    def own_rows(self, rows: jax.Array) -> jax.Array:
        """Selects this replica's piece: [global batch, ...] -> [rows of the piece, ...]."""
        if self.microbatches > 1:
            rows = rows.reshape(self.microbatches, -1, *rows.shape[1:])[self.microbatch]
        if not self.axis:
            return rows
        return rows.reshape(self.count, -1, *rows.shape[1:])[jax.lax.axis_index(self.axis)]
