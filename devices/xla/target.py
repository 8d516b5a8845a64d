"""The targets for JAX's own devices: CPU, GPU and TPU, compiled by XLA or run op by op."""

import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jaxlib
import numpy as np
from jax.sharding import Mesh

from ropeway.devices.hosts.rendezvous import ALONE, Hosts
from ropeway.devices.memory import peak_host_memory
from ropeway.devices.native import library
from ropeway.devices.native.fusion import fused
from ropeway.devices.native.rewrite import with_native_kernels
from ropeway.devices.replicas import AXIS, CPU_REPLICAS
from ropeway.devices.runtime import MOST_CPU_DEVICES, cpu_name, start_jax
from ropeway.devices.target import (
    DeviceAbsent,
    LookUp,
    Rewrite,
    Signature,
    Step,
    TargetInfo,
    TooFewDevices,
    Tree,
)
from ropeway.devices.xla import nvidia
from ropeway.devices.xla.placement import Held, Placement
from ropeway.devices.xla.program import XlaProgram
from ropeway.errors import UserError

_ON_CPU: dict[str, Any] = {
    # By default XLA gives convolutions and products to YNNPACK, whose kernel gradient takes up to
    # six times as long as Eigen's. This leaves YNNPACK only the reductions, where it is faster.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE",
    # This pass drops barriers early. XLA would then keep values in memory that were meant to be
    # gathered or computed again.
    "xla_disable_hlo_passes": "cse_barrier_expander",
}
_DETERMINISTIC: dict[str, Any] = {
    # XLA's page "Determinism (GPU)" says that this covers scatters, products and convolutions. It
    # also covers max-pooling's gradient, which has become a scatter by then.
    "xla_gpu_exclude_nondeterministic_ops": True,
    # Or each scatter, such as an embedding's gradient, would become a serial loop.
    "xla_gpu_enable_scatter_determinism_expander": True,
    "xla_gpu_autotune_level": 0,  # or timings would choose the kernels
}
_CAPABILITIES = frozenset({"fp32", "bf16", "fp16", "data_parallel", "fsdp", "trace", "jit"})


def _open(
    platform: str | None,
    op_by_op: bool,
    /,
    replicas: int | None,
    threads: int | None,
    deterministic: bool,
    hosts: Hosts,
    native: bool = False,
) -> "XlaTarget":
    """Opens a target on a JAX platform, or on the one that JAX prefers if `platform` is None."""
    host_count = hosts.place.count
    if op_by_op and host_count > 1:
        raise UserError("device=interpreter runs on one host. Use device=cpu.")
    own_count = replicas and replicas // host_count
    start_jax(
        accelerators=platform != "cpu",
        cpu_devices=min(own_count or CPU_REPLICAS, MOST_CPU_DEVICES),
        threads=threads,
        hosts=hosts,
    )
    try:
        found = jax.devices(platform)
    except RuntimeError as error:
        install = nvidia.install_command() if platform == "gpu" else "pip install -e '.[tpu]'"
        raise DeviceAbsent(
            f"JAX finds no {str(platform).upper()}. If there is one, "
            f"run `{install}` in Ropeway's folder."
        ) from error
    is_auto, platform = platform is None, found[0].platform
    by_host = [[x for x in found if x.process_index == index] for index in range(host_count)]
    fewest = min(map(len, by_host))
    own_count = own_count or (CPU_REPLICAS if platform == "cpu" else fewest)
    count, first = own_count * host_count, own_count * jax.process_index()
    if platform == "cpu" and own_count > MOST_CPU_DEVICES:
        raise TooFewDevices(
            f"parallel.devices={count} needs {own_count:,} threads and as many copies of the model "
            f"in this machine's memory, and XLA runs {MOST_CPU_DEVICES} on a CPU at most. "
            f"Use {MOST_CPU_DEVICES * host_count} or fewer."
        )
    if own_count > fewest:
        raise TooFewDevices(
            f"parallel.devices={count}, but this job has {fewest * host_count} {platform} devices. "
            f"Use {fewest * host_count} or fewer."
        )
    info = TargetInfo(
        name="interpreter" if op_by_op else platform,
        hardware=cpu_name() if platform == "cpu" else found[0].device_kind,
        replicas=count,
        share=range(first, first + own_count),
        memory=(by_host[jax.process_index()][0].memory_stats() or {}).get("bytes_limit"),
        available=None if platform == "cpu" else len(found),
        visibility_variable="CUDA_VISIBLE_DEVICES" if platform == "gpu" else None,
        rewrite=operator.call if op_by_op else _rewrite_for(found[0], deterministic),
        capabilities=_capabilities_of(found[0]),
        versions={"jax": jax.__version__, "jaxlib": jaxlib.__version__},
        note=nvidia.unused_card_note() if is_auto and platform == "cpu" else "",
    )
    if native and platform == "cpu" and not op_by_op:
        info = _with_native_kernels_if_available(info)
    mesh = Mesh(np.ravel([own[:own_count] for own in by_host]), (AXIS,))
    options = (_DETERMINISTIC if deterministic else {}) | (_ON_CPU if platform == "cpu" else {})
    return XlaTarget(info, mesh, op_by_op, options, hosts)


def _with_native_kernels_if_available(info: TargetInfo) -> TargetInfo:
    try:
        library.loaded()
    except library.Unavailable as error:
        return replace(info, why_no_kernels=str(error))
    return replace(info, rewrite=with_native_kernels, kernels=f"oneDNN {library.ONEDNN}")


def _capabilities_of(device: jax.Device) -> frozenset[str]:
    if device.platform == "tpu":  # it forbids other processes, from which a benchmark opens it
        return _CAPABILITIES | {"tf32"}
    capabilities = _CAPABILITIES | {"benchmark"}
    if (generation := nvidia.generation(device)) is None:
        return capabilities
    return capabilities | {"tf32"} if generation >= nvidia.AMPERE else capabilities - {"bf16"}


def _rewrite_for(device: jax.Device, deterministic: bool) -> Rewrite:
    # The gradient of cuDNN's attention is not deterministic.
    if (nvidia.generation(device) or 0) >= nvidia.AMPERE and not deterministic:
        return nvidia.with_fused_attention
    return fused if device.platform == "cpu" else operator.call


def stand_in(count: int) -> "XlaTarget | None":
    """Returns a target of `count` virtual CPU devices, on which a dry run can compile.

    They stand in for absent accelerators. The result is None if JAX was started with too few
    virtual devices.
    """
    if len(devices := jax.devices("cpu")[:count]) < count:
        return None
    info = TargetInfo(
        name="cpu",
        hardware="stand-ins",
        replicas=count,
        capabilities=_CAPABILITIES | {"benchmark", "tf32"},
        versions={},
        available=count,
        memory=(jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"),
    )
    return XlaTarget(info, Mesh(np.array(devices), (AXIS,)), False, _ON_CPU, ALONE)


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

    def load(self, step: Step, signature: Signature) -> XlaProgram:
        placement = Placement(self.mesh, self.info.sharding)
        return XlaProgram(
            step, signature, placement, self.op_by_op, self.compiler_options, self.hosts
        )

    def hold(self, slabs: Iterable[Tree], count: int, look_up: LookUp) -> Callable[[Tree], Tree]:
        return Held(Placement(self.mesh, self.info.sharding), slabs, count, look_up)

    def peak_memory(self) -> int:
        reports = [device.memory_stats() or {} for device in self.mesh.local_devices]
        return sum(report.get("peak_bytes_in_use", 0) for report in reports) or peak_host_memory()

    def close(self) -> None:
        pass
