"""Starting JAX, which fixes its devices and threads once for each process."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import jax
import psutil

from ropeway.conf.folders import cache_folder
from ropeway.devices.hosts.rendezvous import ALONE, Hosts
from ropeway.devices.hosts.xla import initialize
from ropeway.errors import UserError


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
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("xla")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    logging.getLogger("jax._src.xla_bridge").setLevel(logging.ERROR)
    if hosts.place.count > 1:
        initialize(hosts)
    with environment({"PJRT_NPROC": str(threads)} if threads else {}):
        try:
            jax.devices()
        except RuntimeError as error:
            raise UserError(f"JAX cannot start: {error} Mend that, or use device=cpu.") from error


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables for the length of the block."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def cpu_name() -> str:
    """Returns the CPU's model name, or its architecture where the system gives no name."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, os.uname().machine)


def peak_host_memory(pid: int | None = None) -> int:
    """Returns the largest resident size so far of a process, by default this one, in bytes.

    Where the system records no peak, it returns the present size.
    """
    process = psutil.Process(pid)
    status = Path(f"/proc/{process.pid}/status")
    if status.exists() and (peak := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        return 1024 * int(peak[1])
    return process.memory_info().rss
