"""Finding this process's place among a job's hosts, from settings, a launcher or a rank table."""

import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path

import psutil

from ropeway.conf.schema import ParallelConfig
from ropeway.devices.hosts.rank_table import read_rank_table
from ropeway.errors import UserError

_PORTS = range(21_000, 23_000, 2)  # the rendezvous uses the port after the coordinator's


@dataclass(frozen=True)
class Place:
    """This process's index among a job's hosts, their count, and the address where they meet."""

    count: int = 1
    index: int = 0
    coordinator: str = ""  # the first host's IPv4 address
    port: int = 0
    local_index: int | None = None  # its index on its machine, if several processes share that


@dataclass(frozen=True)
class _Hint:
    """What a launcher or a rank table says about this process's place."""

    count: int | None = None
    index: int | None = None
    first_host: str | None = None
    job: int = 0
    local_index: int | None = None


def find_place(parallel: ParallelConfig) -> Place:
    """Returns this process's place, from `parallel`, Open MPI, Slurm or a rank table."""
    # With RANK_ID, an Ascend launcher has made each process a rank, and they meet by themselves.
    if parallel.hosts == 1 or (parallel.hosts is None and os.environ.get("RANK_ID")):
        return Place()
    hint = _open_mpi() or _slurm() or _rank_table() or _Hint()
    count = parallel.hosts or hint.count
    index = hint.index if parallel.host_index is None else parallel.host_index
    if count == 1 or (count, index, parallel.coordinator) == (None, None, None):
        return Place()
    name, _, port = (parallel.coordinator or hint.first_host or "").partition(":")
    if count is None or index is None or not name:
        missing = "hosts" if count is None else "host_index" if index is None else "coordinator"
        raise UserError(f"A job on several hosts needs parallel.{missing}. Set it on every host.")
    if index >= count:
        raise UserError(
            f"parallel.host_index={index} is not below parallel.hosts={count}. Count from 0."
        )
    if parallel.devices and parallel.devices % count:
        raise UserError(
            f"parallel.devices={parallel.devices} does not divide among parallel.hosts={count}. "
            "It counts the devices of all hosts."
        )
    try:
        address = socket.gethostbyname(name)
    except OSError as error:
        raise UserError(
            f"parallel.coordinator={name} has no IPv4 address. Check the name."
        ) from error
    is_loopback_unasked = address.startswith("127.") and name not in (address, "localhost")
    if is_loopback_unasked and hint.local_index is None:
        raise UserError(
            f"Here, {name} means {address}, which other hosts cannot reach. "
            "Set parallel.coordinator to host 0's IP address."
        )
    number = int(port or _PORTS[hint.job % len(_PORTS)])
    return Place(count, index, address, number, hint.local_index)


def _slurm() -> _Hint | None:
    """Reads srun's variables. Those of sbatch would mislead, as a batch script has them too."""
    env = os.environ
    if (count := int(env.get("SLURM_STEP_NUM_TASKS", 1))) == 1:
        return None
    first = re.sub(r"\[(\d+)[^]]*]", r"\1", env["SLURM_STEP_NODELIST"]).partition(",")[0]
    shares_a_node = count > int(env.get("SLURM_STEP_NUM_NODES", count))
    job = int(env["SLURM_JOB_ID"]) * 7 + int(env.get("SLURM_STEP_ID", 0))
    local_index = int(env["SLURM_LOCALID"]) if shares_a_node else None
    return _Hint(count, int(env["SLURM_PROCID"]), first, job, local_index)


def _open_mpi() -> _Hint | None:
    """Reads Open MPI's variables, which do not always say where rank 0 is."""
    env = os.environ
    if (count := int(env.get("OMPI_COMM_WORLD_SIZE", 1))) == 1:
        return None
    here = int(env.get("OMPI_COMM_WORLD_LOCAL_SIZE", 1))
    # Version 4 names the host of mpirun, which has rank 0 if it is first in the host list.
    launcher = re.search(r"tcp://([\d.]+)", env.get("OMPI_MCA_orte_hnp_uri", ""))
    first = "127.0.0.1" if here == count else launcher[1] if launcher else None
    job = sum(env.get("PMIX_NAMESPACE", "").encode())
    local_index = int(env["OMPI_COMM_WORLD_LOCAL_RANK"]) if here > 1 else None
    return _Hint(count, int(env["OMPI_COMM_WORLD_RANK"]), first, job, local_index)


def _rank_table() -> _Hint | None:
    if not (file := os.environ.get("RANK_TABLE_FILE")):
        return None
    servers = [server.server_id for server in read_rank_table(Path(file)).servers]
    own = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
    here = [index for index, server in enumerate(servers) if server in {*own, socket.gethostname()}]
    return _Hint(len(servers), here[0] if len(here) == 1 else None, servers[0])
