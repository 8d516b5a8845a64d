"""The program that runs a step on a mesh of JAX's own devices."""

import functools
import operator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from ropeway.devices.hosts.rendezvous import Hosts
from ropeway.devices.jaxprs import equations_in
from ropeway.devices.replicas import AXIS
from ropeway.devices.sharding.layout import Resident
from ropeway.devices.sharding.transform import on_shards
from ropeway.devices.target import Sent, Signature, Step, Tree, size_in_bytes
from ropeway.devices.xla.placement import Placement, placed, shapes_on

_LARGEST_LOOPED = 2**26  # bytes of state on a CPU


class XlaProgram:
    """A `Program` that steps through a chunk on JAX's devices, in one loop or call by call.

    Chunks are padded to `capacity` and the loop's length is an argument, so that one compilation
    serves chunks of every length. Arrays that the step returns unchanged, such as frozen weights,
    are called fixed. They are kept apart from the rest of the state, and are never copied.
    """

    def __init__(
        self,
        step: Step,
        signature: Signature,
        placement: Placement,
        op_by_op: bool,
        compiler_options: dict[str, Any],
        hosts: Hosts,
    ) -> None:
        self._signature, self._placement, self._hosts = signature, placement, hosts
        self._op_by_op, self._compiler_options = op_by_op, compiler_options
        self._everywhere, self._by_replica = placement.everywhere, placement.along(1)
        self._is_fixed: Tree = None  # a bool for each array of the state, set by tracing the step
        mesh, self._state_shapes = placement.mesh, placement.shapes(signature.state)
        own_step = on_shards(step, signature.state, placement.sharding)

        def noting_fixed_arrays(state: Tree, shared: Tree, rows: Tree) -> tuple[Tree, Tree]:
            after, outputs = own_step(state, shared, rows)
            self._is_fixed = jax.tree.map(operator.is_, after, state)
            return after, outputs

        def step_on_mesh(state: Tree, shared: Tree, rows: Tree) -> tuple[Tree, Tree]:
            specs = jax.tree.map(lambda x: x.sharding.spec, self._state_shapes)
            on_every_replica = _on_every_replica(noting_fixed_arrays, mesh, specs)
            after, outputs = on_every_replica(state, shared, rows)
            return self._split_state(after)[0], outputs

        self._step = jax.jit(step_on_mesh)
        # The arguments are sharded as in a chunk, or compiling would trace the step again.
        traced = self._step.trace(
            self._state_shapes,
            shapes_on(self._everywhere, signature.shared),
            shapes_on(placement.along(0), signature.rows),
        )
        self._jaxpr, self._outputs = traced.jaxpr, traced.out_info[1]
        live, _ = dce_jaxpr(self._jaxpr.jaxpr, [True] * len(self._jaxpr.out_avals))
        on_cpu = mesh.devices[0].platform == "cpu"
        # XLA's CPU convolution is several times slower inside a loop.
        convolves = (x.primitive is jax.lax.conv_general_dilated_p for x in equations_in(live.eqns))
        # A loop gains nothing for a large model, and XLA would hold widened weights throughout it.
        is_large = size_in_bytes(signature.state) > _LARGEST_LOOPED
        self._looped = not (op_by_op or (on_cpu and (is_large or any(convolves))))
        # Virtual CPU devices share threads, and deadlock in all-reduce if dozens of calls queue.
        self._waits_for_each_call = on_cpu and mesh.size > 1
        self.capacity = signature.steps_per_chunk(size_in_bytes(self._outputs))
        self.traffic: dict[str, float] = {}
        self._listings: dict[str, object] = {"jaxpr.txt": self._jaxpr}

    def _split_state(self, state: Tree) -> tuple[list[Any], list[Any]]:
        """Splits the state's arrays into those that change and those that are fixed."""
        changing: list[Any] = []
        fixed: list[Any] = []
        for x, is_fixed in zip(*map(jax.tree.leaves, (state, self._is_fixed)), strict=True):
            (fixed if is_fixed else changing).append(x)
        return changing, fixed

    def _merge_state(self, changing: list[jax.Array], fixed: list[jax.Array]) -> Tree:
        sources = iter(changing), iter(fixed)
        return jax.tree.map(lambda is_fixed: next(sources[is_fixed]), self._is_fixed)

    def _advance(self, index: jax.Array, carry: Tree, fixed: list[jax.Array], chunk: Tree) -> Tree:
        """Takes the chunk's step at `index`, and writes its outputs into the carry."""
        changing, outputs = carry
        state = self._merge_state(changing, fixed)
        changing, output = self._step(state, *jax.tree.map(lambda x: x[index], chunk))
        return changing, jax.tree.map(lambda all_, one: all_.at[index].set(one), outputs, output)

    def _loop(self, steps: jax.Array, carry: Tree, *given: Tree) -> Tree:
        return jax.lax.fori_loop(0, steps, lambda i, c: self._advance(i, c, *given), carry)

    def compile(self) -> None:
        if self._op_by_op:
            self._call: Any = jax.disable_jit()(self._advance)
            return

        changing, fixed = self._split_state(self._state_shapes)
        lowered = jax.jit(
            self._loop if self._looped else self._advance,
            donate_argnums=1,
            out_shardings=([x.sharding for x in changing], self._by_replica),
        ).lower(
            shapes_on(self._everywhere, np.int32(0)),
            (changing, shapes_on(self._by_replica, self._outputs, self.capacity)),
            fixed,
            (
                shapes_on(self._everywhere, self._signature.shared, self.capacity),
                shapes_on(self._by_replica, self._signature.rows, self.capacity),
            ),
        )
        self._listings["stablehlo.txt"] = lowered.as_text()
        self._call = lowered.compile(self._compiler_options)

    def peak_bytes(self) -> int | None:
        """Returns a call's peak memory on each device, by the compiler's analysis."""
        if self._op_by_op:
            return None
        if not hasattr(self, "_call"):
            self.compile()
        if (found := self._call.memory_analysis()) is None:
            return None
        results = found.output_size_in_bytes - found.alias_size_in_bytes
        return found.argument_size_in_bytes + results + found.temp_size_in_bytes

    def write(self, state: Tree) -> None:
        self._changing: list[jax.Array] = []  # so that a device never holds two states
        self._fixed: list[jax.Array] = []
        # The changing arrays are copied, or donation would reuse the caller's memory.
        arrays = self._placement.put(*map(jax.tree.leaves, (state, self._is_fixed)))
        self._changing, self._fixed = self._split_state(arrays)

    def take_over(self, source: "XlaProgram") -> None:
        self._changing, self._fixed = source._changing, source._fixed
        source._changing, source._fixed = [], []

    def send(self, shared: Tree, rows: Tree) -> Sent:
        empty = jax.tree.map(lambda x: np.zeros((self.capacity, *x.shape), x.dtype), self._outputs)
        outputs = placed(empty, self._by_replica)
        chunk = (
            placed(jax.tree.map(self._padded, shared), self._everywhere),
            placed(jax.tree.map(self._padded, rows), self._by_replica),
        )
        steps = len(jax.tree.leaves((shared, rows))[0])
        return functools.partial(self._run, steps, *jax.block_until_ready((chunk, outputs)))

    def run(self, shared: Tree, rows: Tree) -> Tree:
        return self.send(shared, rows)()

    def _run(self, steps: int, chunk: Tree, outputs: Tree) -> Tree:
        carry = self._changing, outputs
        for argument in [steps] if self._looped else range(steps):
            carry = self._call(np.int32(argument), carry, self._fixed, chunk)
            if self._waits_for_each_call:
                jax.block_until_ready(carry)
        self._changing, outputs = carry
        if self._placement.mesh.is_multi_process:
            outputs = multihost_utils.process_allgather(outputs, tiled=True)
        return jax.tree.map(lambda x: x[:steps], jax.device_get(outputs))

    def _padded(self, values: np.ndarray) -> np.ndarray:
        if len(values) == self.capacity:
            return values
        padded = np.zeros((self.capacity, *values.shape[1:]), values.dtype)
        padded[: len(values)] = values
        return padded

    def read(self, replica: int = 0) -> Tree:
        def on_host(x: jax.Array | Resident, is_fixed: bool) -> np.ndarray:
            if isinstance(x, Resident):
                return x.fetch()
            return (np.asarray if is_fixed else np.array)(x.addressable_shards[replica].data)

        return jax.tree.map(on_host, self.view(), self._is_fixed)

    def view(self) -> Tree:
        state = self._merge_state(self._changing, self._fixed)
        return jax.tree.map(self._placement.view, state, self._signature.state)

    def agree(self, *values: int) -> list[int]:
        return np.max(self._hosts.gather(list(map(int, values))), axis=0).tolist()

    def listings(self) -> dict[str, str]:
        texts = {name: str(listing) for name, listing in self._listings.items()}
        self._listings.update(texts)  # printing a large jaxpr is slow
        return texts


def _on_every_replica(step: Step, mesh: Mesh, state_specs: Tree) -> Step:
    def replica(state: Tree, shared: Tree, rows: Tree) -> tuple[Tree, Tree]:
        state, outputs = step(state, shared, rows)
        return state, jax.tree.map(lambda x: x[None], outputs)

    if mesh.size == 1:
        return replica
    # With check_vma, JAX would add collectives of its own. Here the step states them all, so that
    # it means the same on every target.
    return jax.shard_map(
        replica,
        mesh=mesh,
        in_specs=(state_specs, P(), P(AXIS)),
        out_specs=(state_specs, P(AXIS)),
        check_vma=False,
    )
