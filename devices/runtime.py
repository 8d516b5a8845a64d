"""Starting JAX, which fixes its devices and threads once for each process."""

import logging
import os
import re
from pathlib import Path

import jax
import psutil
from jax._src import compilation_cache

from ropeway.devices.hosts.rendezvous import ALONE, Hosts
from ropeway.devices.hosts.xla import initialize
from ropeway.disk_cache import Entry, cache_folder
from ropeway.errors import UserError
from ropeway.interpreter import environment

MOST_CPU_DEVICES = 256  # an all-reduce needs a thread for each device, and XLA has no more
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
    logging.getLogger("jax._src.xla_bridge").setLevel(logging.ERROR)
    if hosts.place.count > 1:
        initialize(hosts)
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


class _Programs:
    """XLA's compiled programs in Ropeway's cache, with the members that JAX asks of its own."""

    def __init__(self) -> None:
        self._path = cache_folder("xla")

    def get(self, key: str) -> bytes | None:
        return Entry("xla", key).find(lambda folder: (folder / "program").read_bytes())

    def put(self, key: str, value: bytes) -> None:
        Entry("xla", key).store(lambda folder: (folder / "program").write_bytes(value))


def _cache_programs() -> None:
    jax.config.update("jax_compilation_cache_dir", str(cache_folder("xla")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # Or XLA would keep a GPU's tuning results in that folder, unchecked.
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    # JAX's own cache writes in place and never replaces a damaged file. It has no public hook.
    compilation_cache._cache = _Programs()  # type: ignore[assignment]


def cpu_name() -> str:
    """Returns the CPU's model name, or its architecture where the system gives no name."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, os.uname().machine)


def peak_host_memory(pid: int | None = None) -> int:
    """Returns the peak resident size of a process, by default this one, in bytes.

    Where the system records no peak, it returns the current size.
    """
    process = psutil.Process(pid)
    status = Path(f"/proc/{process.pid}/status")
    if status.exists() and (peak := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        return 1024 * int(peak[1])
    return process.memory_info().rss
