"""JAX's own devices: CPU, GPU and TPU, compiled by XLA or run op by op."""

import functools
import operator
from dataclasses import dataclass
from typing import Any

import jax
import jaxlib
import numpy as np
from jax.experimental import multihost_utils
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from ropeway.devices import nvidia
from ropeway.devices.fusion import fused
from ropeway.devices.hosts.rendezvous import Hosts
from ropeway.devices.replicas import AXIS, CPU_REPLICAS
from ropeway.devices.runtime import MOST_CPU_DEVICES, cpu_name, peak_host_memory, start_jax
from ropeway.devices.target import DeviceAbsent, Signature, Step, TargetInfo, Tree, size_in_bytes
from ropeway.errors import UserError

# XLA gives convolutions and products to YNNPACK by default, whose kernel gradient takes up to six
# times as long as Eigen's. It keeps the reductions, where it is ahead.
_ON_CPU: dict[str, Any] = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"}
# By XLA's "Determinism (GPU)", the first covers scatters, products and convolutions. Max-pooling's
# gradient becomes a scatter before that. The second keeps timings from choosing the kernels.
_DETERMINISTIC: dict[str, Any] = {
    "xla_gpu_exclude_nondeterministic_ops": True,
    "xla_gpu_autotune_level": 0,
}


def _open(
    platform: str | None,
    op_by_op: bool,
    /,
    replicas: int | None,
    threads: int | None,
    deterministic: bool,
    hosts: Hosts,
) -> "XlaTarget":
    host_count = hosts.place.count
    if op_by_op and host_count > 1:
        raise UserError("device=interpreter runs on one host. Use device=cpu.")
    own_count = replicas and replicas // host_count
    start_jax(
        accelerators=platform != "cpu",
        cpu_devices=own_count or CPU_REPLICAS,
        threads=threads,
        hosts=hosts,
    )
    try:
        found = jax.devices(platform)
    except RuntimeError as error:
        install = nvidia.install_command() if platform == "gpu" else "pip install '.[tpu]'"
        raise DeviceAbsent(
            f"JAX finds no {str(platform).upper()}. If there is one, "
            f"run `{install}` in Ropeway's folder."
        ) from error
    is_left_to_jax, platform = platform is None, found[0].platform
    by_host = [[x for x in found if x.process_index == index] for index in range(host_count)]
    fewest = min(map(len, by_host))
    own_count = own_count or (CPU_REPLICAS if platform == "cpu" else fewest)
    count, first = own_count * host_count, own_count * jax.process_index()
    if platform == "cpu" and own_count > MOST_CPU_DEVICES:
        raise UserError(
            f"parallel.devices={count} needs {own_count:,} threads and as many copies of the model "
            f"in this machine's memory, and XLA runs {MOST_CPU_DEVICES} on a CPU at most. "
            f"Use {MOST_CPU_DEVICES * host_count} or fewer."
        )
    if own_count > fewest:
        raise UserError(
            f"parallel.devices={count}, but this job has {fewest * host_count} {platform} devices. "
            f"Use {fewest * host_count} or fewer."
        )
    capabilities = {"fp32", "bf16", "fp16", "data_parallel", "trace"}
    if platform != "tpu":  # a benchmark opens the device from other processes, which a TPU forbids
        capabilities.add("benchmark")
    if platform == "tpu" or (platform == "gpu" and nvidia.has_tf32(found[0])):
        capabilities.add("tf32")
    info = TargetInfo(
        name="interpreter" if op_by_op else platform,
        hardware=cpu_name() if platform == "cpu" else found[0].device_kind,
        replicas=count,
        share=range(first, first + own_count),
        available=None if platform == "cpu" else len(found),
        visibility_variable="CUDA_VISIBLE_DEVICES" if platform == "gpu" else None,
        rewrite=fused if platform == "cpu" and not op_by_op else operator.call,
        capabilities=frozenset(capabilities),
        versions={"jax": jax.__version__, "jaxlib": jaxlib.__version__},
        note=nvidia.unused_card_note() if is_left_to_jax and platform == "cpu" else "",
    )
    mesh = Mesh(np.ravel([own[:own_count] for own in by_host]), (AXIS,))
    options = (_DETERMINISTIC if deterministic else {}) | (_ON_CPU if platform == "cpu" else {})
    return XlaTarget(info, mesh, op_by_op, options, hosts)


auto = functools.partial(_open, None, False)
cpu = functools.partial(_open, "cpu", False)
gpu = functools.partial(_open, "gpu", False)
tpu = functools.partial(_open, "tpu", False)
interpreter = functools.partial(_open, "cpu", True)


@dataclass
class XlaTarget:
    """A `Target` on a mesh of JAX's own devices, with one replica on each."""

    info: TargetInfo
    mesh: Mesh
    op_by_op: bool
    compiler_options: dict[str, Any]
    hosts: Hosts

    def load(self, step: Step, signature: Signature) -> "XlaProgram":
        return XlaProgram(step, signature, self)

    def peak_memory(self) -> int:
        reports = [device.memory_stats() or {} for device in self.mesh.local_devices]
        return sum(report.get("peak_bytes_in_use", 0) for report in reports) or peak_host_memory()

    def close(self) -> None:
        pass


class XlaProgram:
    """A `Program` that steps through a chunk on JAX's devices, in one loop or call by call.

    Chunks are padded to `capacity` and the loop's length is an argument, so that one compilation
    serves chunks of every length.
    """

    def __init__(self, step: Step, signature: Signature, target: XlaTarget) -> None:
        self._signature, self._target, mesh = signature, target, target.mesh
        self._everywhere = NamedSharding(mesh, P())
        self._by_replica = NamedSharding(mesh, P(None, AXIS))
        self._step = jax.jit(_on_every_replica(step, mesh))
        # Placed as they will be in a chunk, or compiling would trace the step a second time.
        traced = self._step.trace(
            *_shapes((signature.state, signature.shared), self._everywhere),
            _shapes(signature.rows, NamedSharding(mesh, P(AXIS))),
        )
        self._jaxpr, self._outputs = traced.jaxpr, traced.out_info[1]
        live, _ = dce_jaxpr(self._jaxpr.jaxpr, [True] * len(self._jaxpr.out_avals))
        on_cpu = mesh.devices[0].platform == "cpu"
        # XLA's CPU convolution is several times slower inside a loop.
        self._looped = not (target.op_by_op or (on_cpu and _convolves(live)))
        # Virtual CPU devices share threads, and deadlock in all-reduce if dozens of calls queue.
        self._waits_for_each_call = on_cpu and mesh.size > 1
        self.capacity = signature.steps_per_chunk(size_in_bytes(self._outputs))
        self.traffic: dict[str, float] = {}
        self._listings: dict[str, Any] = {"jaxpr.txt": self._jaxpr}

    def _advance(self, index: Any, carry: Tree, chunk: Tree) -> Tree:
        state, outputs = carry
        state, output = self._step(state, *jax.tree.map(lambda x: x[index], chunk))
        return state, jax.tree.map(lambda all_, one: all_.at[index].set(one), outputs, output)

    def _loop(self, steps: Any, carry: Tree, chunk: Tree) -> Tree:
        return jax.lax.fori_loop(0, steps, lambda i, c: self._advance(i, c, chunk), carry)

    def compile(self) -> None:
        if self._target.op_by_op:
            self._call: Any = jax.disable_jit()(self._advance)
            return

        lowered = jax.jit(
            self._loop if self._looped else self._advance,
            donate_argnums=1,
            out_shardings=(self._everywhere, self._by_replica),
        ).lower(
            _shapes(np.int32(0), self._everywhere),
            (
                _shapes(self._signature.state, self._everywhere),
                _shapes(self._outputs, self._by_replica, self.capacity),
            ),
            (
                _shapes(self._signature.shared, self._everywhere, self.capacity),
                _shapes(self._signature.rows, self._by_replica, self.capacity),
            ),
        )
        self._listings["stablehlo.txt"] = lowered.as_text()
        self._call = lowered.compile(self._target.compiler_options)

    def write(self, state: Tree) -> None:
        if self._target.mesh.is_multi_process:
            state = multihost_utils.broadcast_one_to_all(state)
        # The copy keeps donation from reusing the caller's memory.
        self._state = _placed(jax.tree.map(self._copied, state), self._everywhere)

    def _copied(self, x: Any) -> Any:
        is_here = isinstance(x, jax.Array) and x.sharding == self._everywhere
        return jax.device_put(x, self._everywhere, may_alias=False) if is_here else np.array(x)

    def run(self, shared: Tree, rows: Tree) -> Tree:
        steps = len(jax.tree.leaves(rows)[0])
        empty = jax.tree.map(lambda x: np.zeros((self.capacity, *x.shape), x.dtype), self._outputs)
        carry = self._state, _placed(empty, self._by_replica)
        chunk = (
            _placed(jax.tree.map(self._padded, shared), self._everywhere),
            _placed(jax.tree.map(self._padded, rows), self._by_replica),
        )
        for argument in [steps] if self._looped else range(steps):
            carry = self._call(np.int32(argument), carry, chunk)
            if self._waits_for_each_call:
                jax.block_until_ready(carry)
        self._state, outputs = carry
        if self._target.mesh.is_multi_process:
            outputs = multihost_utils.process_allgather(outputs, tiled=True)
        return jax.tree.map(lambda x: np.asarray(x)[:steps], outputs)

    def _padded(self, values: np.ndarray) -> np.ndarray:
        if len(values) == self.capacity:
            return values
        padded = np.zeros((self.capacity, *values.shape[1:]), values.dtype)
        padded[: len(values)] = values
        return padded

    def read(self, replica: int = 0) -> Tree:
        return jax.tree.map(lambda x: np.array(x.addressable_data(replica)), self._state)

    def view(self) -> Tree:
        """The state on the devices, which the next `run` uses up. Several hosts get a copy."""
        return self.read() if self._target.mesh.is_multi_process else self._state

    def agree(self, *values: int) -> list[int]:
        return np.max(self._target.hosts.gather(list(map(int, values))), axis=0).tolist()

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
