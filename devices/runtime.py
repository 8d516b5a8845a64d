"""Starting JAX, which fixes its devices and threads once for each process."""

import os
import sys
from pathlib import Path

import jax

from ropeway.devices import jax_internals
from ropeway.devices.hosts.rendezvous import ALONE, Hosts
from ropeway.disk_cache import cache_folder
from ropeway.errors import UserError
from ropeway.interpreter import environment

MOST_CPU_DEVICES = 256  # an all-reduce needs a thread for each device, and XLA has no more
_EXTRA_SECONDS = 600  # added to Ropeway's own timeout, so that Ropeway reports a lost host first
_GPU_MEMORY = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # since a benchmark or a trial opens the GPU too
    "XLA_CLIENT_MEM_FRACTION": "0.95",  # or XLA would stop at 75%. The rest is for CUDA and NCCL
}


def start_jax(
    *, accelerators: bool, cpu_devices: int, threads: int | None, hosts: Hosts = ALONE
) -> None:
    """Starts JAX's back ends. If they are running already, they stay as they are."""
    try:
        jax.config.update("jax_num_cpu_devices", cpu_devices)
    except RuntimeError:
        return
    if not accelerators:
        jax.config.update("jax_platforms", "cpu")  # or JAX would reserve the memory of every GPU
    elif (named := jax.config.values["jax_platforms"]) and "cpu" not in named.split(","):
        jax.config.update("jax_platforms", f"{named},cpu")  # which `on_host` needs
    if jax.config.values["jax_compilation_cache_dir"] is None:
        _cache_programs()
    jax_internals.quieten_back_ends()
    if hosts.place.count > 1:
        _join_hosts(hosts)
    variables = {name: x for name, x in _GPU_MEMORY.items() if name not in os.environ}
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" in os.environ:  # the older name, and jaxlib refuses both
        variables.pop("XLA_CLIENT_MEM_FRACTION", None)
    with environment(variables | ({"PJRT_NPROC": str(threads)} if threads else {})):
        try:
            jax.devices()
        except RuntimeError as error:
            raise UserError(f"JAX cannot start: {error} Mend that, or use device=cpu.") from error
    if hosts.place.count > 1 and jax.default_backend() == "cpu":
        # With JAX 0.12, a program from the cache hangs in gloo's collectives.
        jax.config.update("jax_enable_compilation_cache", False)


def _join_hosts(hosts: Hosts) -> None:
    """Joins this host to JAX's distributed runtime. JAX's back ends must not have started."""
    place = hosts.place
    address = f"{place.coordinator}:{place.port}"
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from us
    jax.distributed.initialize(
        address,
        place.count,
        place.index,
        place.local_index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,  # the default is every interface
        heartbeat_timeout_seconds=round(hosts.timeout) + _EXTRA_SECONDS,
    )
    jax_internals.bind_gloo_to(hosts.address)
    _silence_native_output()


def _silence_native_output() -> None:
    """Discards native code's stdout, where gloo reports each connection. Python's is kept."""
    sys.stdout.flush()
    sys.stdout = os.fdopen(os.dup(1), "w", 1, sys.stdout.encoding, sys.stdout.errors)
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), 1)


def _cache_programs() -> None:
    jax.config.update("jax_compilation_cache_dir", str(cache_folder("xla")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # Or XLA would keep a GPU's tuning results in that folder, unchecked.
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    jax_internals.replace_compilation_cache()


def cpu_name() -> str:
    """Returns the CPU's model name, or its architecture where the system gives no name."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, os.uname().machine)
