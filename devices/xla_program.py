"""A step on a mesh of JAX's own devices."""

import operator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from ropeway.devices.hosts.rendezvous import Hosts
from ropeway.devices.replicas import AXIS
from ropeway.devices.target import (
    Signature,
    Step,
    Tree,
    size_in_bytes,
)


class XlaProgram:
    """A `Program` that steps through a chunk on JAX's devices, in one loop or call by call.

    Chunks are padded to `capacity` and the loop's length is an argument, so that one compilation
    serves chunks of every length. What the step returns as it got it, such as frozen weights, is
    kept apart from the rest of the state, and is never copied.
    """

    def __init__(
        self,
        step: Step,
        signature: Signature,
        mesh: Mesh,
        op_by_op: bool,
        compiler_options: dict[str, Any],
        hosts: Hosts,
    ) -> None:
        self._signature, self._mesh, self._hosts = signature, mesh, hosts
        self._op_by_op, self._compiler_options = op_by_op, compiler_options
        self._everywhere = NamedSharding(mesh, P())
        self._by_replica = NamedSharding(mesh, P(None, AXIS))
        self._is_fixed: Tree = None  # for each array of the state, once the step has been traced

        def changes(state: Tree, shared: Tree, rows: Tree) -> tuple[Tree, Tree]:
            after, outputs = step(state, shared, rows)
            self._is_fixed = jax.tree.map(operator.is_, after, state)
            return self._parted(after)[0], outputs

        self._step = jax.jit(_on_every_replica(changes, mesh))
        # Placed as they will be in a chunk, or compiling would trace the step a second time.
        traced = self._step.trace(
            *_shapes((signature.state, signature.shared), self._everywhere),
            _shapes(signature.rows, NamedSharding(mesh, P(AXIS))),
        )
        self._jaxpr, self._outputs = traced.jaxpr, traced.out_info[1]
        live, _ = dce_jaxpr(self._jaxpr.jaxpr, [True] * len(self._jaxpr.out_avals))
        on_cpu = mesh.devices[0].platform == "cpu"
        # XLA's CPU convolution is several times slower inside a loop.
        self._looped = not (op_by_op or (on_cpu and _convolves(live)))
        # Virtual CPU devices share threads, and deadlock in all-reduce if dozens of calls queue.
        self._waits_for_each_call = on_cpu and mesh.size > 1
        self.capacity = signature.steps_per_chunk(size_in_bytes(self._outputs))
        self.traffic: dict[str, float] = {}
        self._listings: dict[str, Any] = {"jaxpr.txt": self._jaxpr}

    def _parted(self, state: Tree) -> tuple[list[Any], list[Any]]:
        """The state's arrays that change, and those that do not."""
        changing: list[Any] = []
        fixed: list[Any] = []
        for x, is_fixed in zip(*map(jax.tree.leaves, (state, self._is_fixed)), strict=True):
            (fixed if is_fixed else changing).append(x)
        return changing, fixed

    def _joined(self, changing: list[Any], fixed: list[Any]) -> Tree:
        sources = iter(changing), iter(fixed)
        return jax.tree.map(lambda is_fixed: next(sources[is_fixed]), self._is_fixed)

    def _advance(self, index: Any, carry: Tree, fixed: Tree, chunk: Tree) -> Tree:
        changing, outputs = carry
        state = self._joined(changing, fixed)
        changing, output = self._step(state, *jax.tree.map(lambda x: x[index], chunk))
        return changing, jax.tree.map(lambda all_, one: all_.at[index].set(one), outputs, output)

    def _loop(self, steps: Any, carry: Tree, *given: Tree) -> Tree:
        return jax.lax.fori_loop(0, steps, lambda i, c: self._advance(i, c, *given), carry)

    def compile(self) -> None:
        if self._op_by_op:
            self._call: Any = jax.disable_jit()(self._advance)
            return

        changing, fixed = self._parted(_shapes(self._signature.state, self._everywhere))
        lowered = jax.jit(
            self._loop if self._looped else self._advance,
            donate_argnums=1,
            out_shardings=(self._everywhere, self._by_replica),
        ).lower(
            _shapes(np.int32(0), self._everywhere),
            (changing, _shapes(self._outputs, self._by_replica, self.capacity)),
            fixed,
            (
                _shapes(self._signature.shared, self._everywhere, self.capacity),
                _shapes(self._signature.rows, self._by_replica, self.capacity),
            ),
        )
        self._listings["stablehlo.txt"] = lowered.as_text()
        self._call = lowered.compile(self._compiler_options)

    def write(self, state: Tree) -> None:
        if self._mesh.is_multi_process:
            state = multihost_utils.broadcast_one_to_all(state)
        changing, fixed = self._parted(state)
        # The copy keeps donation from reusing the caller's memory.
        self._changing = _placed(list(map(self._copied, changing)), self._everywhere)
        self._fixed = _placed(fixed, self._everywhere)

    def _copied(self, x: Any) -> Any:
        is_here = isinstance(x, jax.Array) and x.sharding == self._everywhere
        return jax.device_put(x, self._everywhere, may_alias=False) if is_here else np.array(x)

    def run(self, shared: Tree, rows: Tree) -> Tree:
        steps = len(jax.tree.leaves(rows)[0])
        empty = jax.tree.map(lambda x: np.zeros((self.capacity, *x.shape), x.dtype), self._outputs)
        carry = self._changing, _placed(empty, self._by_replica)
        chunk = (
            _placed(jax.tree.map(self._padded, shared), self._everywhere),
            _placed(jax.tree.map(self._padded, rows), self._by_replica),
        )
        for argument in [steps] if self._looped else range(steps):
            carry = self._call(np.int32(argument), carry, self._fixed, chunk)
            if self._waits_for_each_call:
                jax.block_until_ready(carry)
        self._changing, outputs = carry
        if self._mesh.is_multi_process:
            outputs = multihost_utils.process_allgather(outputs, tiled=True)
        return jax.tree.map(lambda x: np.asarray(x)[:steps], outputs)

    def _padded(self, values: np.ndarray) -> np.ndarray:
        if len(values) == self.capacity:
            return values
        padded = np.zeros((self.capacity, *values.shape[1:]), values.dtype)
        padded[: len(values)] = values
        return padded

    def read(self, replica: int = 0) -> Tree:
        changing = [np.array(x.addressable_data(replica)) for x in self._changing]
        return self._joined(
            changing, [np.asarray(x.addressable_data(replica)) for x in self._fixed]
        )

    def view(self) -> Tree:
        """The state on the devices, which the next `run` uses up. Several hosts get a copy."""
        if self._mesh.is_multi_process:
            return self.read()
        return self._joined(self._changing, self._fixed)

    def agree(self, *values: int) -> list[int]:
        return np.max(self._hosts.gather(list(map(int, values))), axis=0).tolist()

    def listings(self) -> dict[str, str]:
        self._listings = {name: str(listing) for name, listing in self._listings.items()}
        return self._listings


def _shapes(tree: Tree, sharding: NamedSharding, *leading: int) -> Tree:
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((*leading, *x.shape), x.dtype, sharding=sharding), tree
    )


def _placed(tree: Tree, sharding: NamedSharding) -> Tree:
    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)
    # `device_put` would compare the whole array between the hosts, and each has only its rows.
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), tree
    )


def _on_every_replica(step: Step, mesh: Mesh) -> Step:
    def replica(state: Tree, shared: Tree, rows: Tree) -> tuple[Tree, Tree]:
        state, outputs = step(state, shared, rows)
        return state, jax.tree.map(lambda x: x[None], outputs)

    if mesh.size == 1:
        return replica
    # With check_vma, JAX would add collectives of its own. Here the step states them all, so that
    # it means the same on every target.
    return jax.shard_map(
        replica, mesh=mesh, in_specs=(P(), P(), P(AXIS)), out_specs=(P(), P(AXIS)), check_vma=False
    )


def _convolves(jaxpr: core.Jaxpr) -> bool:
    return any(
        equation.primitive is jax.lax.conv_general_dilated_p
        or any(map(_convolves, core.jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )
