"""The environment variables through which ranks find each other."""

import os
import socket
import zlib
from dataclasses import dataclass

from ropeway.devices.ascend.layout import RankLayout, visible_cards
from ropeway.devices.hosts.rendezvous import ALONE, Hosts

LOOPBACK = "127.0.0.1"
_INHERITED = ("MS_ROLE", "MS_NODE_ID", "MS_WORKER_NUM", "RANK_TABLE_FILE")
_LAUNCHER_PORTS = range(20_000, 21_000)  # clear of the ranks' own ports, from 8118 up


@dataclass(frozen=True)
class Rendezvous:
    """The environment variables with which each rank, and the ranks' scheduler, is started."""

    ranks: dict[int, dict[str, str]]  # each rank's whole environment
    scheduler: dict[str, str] | None  # the scheduler's environment, if this process starts it


def job_id() -> str | None:
    """Returns the id that a cluster's scheduler gave this job, if any."""
    return os.environ.get("JOB_ID") or os.environ.get("SLURM_JOB_ID")


def plan_rendezvous(
    layout: RankLayout, collectives: str, timeout: float, hosts: Hosts = ALONE
) -> Rendezvous:
    """Returns the environments through which this process's ranks find all the others.

    The ranks wait for each other for `timeout` seconds, as one of them may still be compiling.
    """
    base = {
        "GLOG_v": "2",
        "PYTHONFAULTHANDLER": "1",
        # With AVX-512, MindSpore's oneDNN takes its reference convolution, 30 times as slow.
        "DNNL_MAX_CPU_ISA": "AVX2",
        "MS_CPU_COMM_OP_TIMEOUT": str(round(timeout)),  # or a rank waits 30 seconds for another
        "HCCL_CONNECT_TIMEOUT": str(min(max(round(timeout), 120), 7200)),  # HCCL's allowed range
        "HCCL_EXEC_TIMEOUT": str(min(max(round(timeout), 1836), 17_340)),  # default to maximum
        # From Open MPI's variables, MindSpore would give all of a host's ranks one number.
        **{name: x for name, x in os.environ.items() if not name.startswith(("OMPI_", "PMIX_"))},
    }
    if collectives == "mccl":
        # Otherwise the thread that waits for a result spins, and takes a core from the others.
        base.setdefault("MS_DEV_RUNTIME_CONF", "graph_pipeline:False")
    common = {name: value for name, value in base.items() if name not in _INHERITED}
    scheduler = None
    if layout.size > 1 and not layout.is_partial:
        # The job gets its own ports, so that two jobs can share a server.
        common.setdefault("HCCL_IF_BASE_PORT", _free_port())
    if layout.is_partial and "MS_ROLE" in base:  # msrun has arranged everything
        common = base
    elif layout.size > 1 and layout.rank_table and collectives == "hccl":
        common["RANK_TABLE_FILE"] = str(layout.rank_table)
    elif layout.size > 1:
        if hosts.place.count > 1:
            common |= {
                "MS_SCHED_HOST": hosts.place.coordinator,
                "MS_SCHED_PORT": str(hosts.place.port),
                "MS_WORKER_IP": hosts.address,
            }
        elif layout.is_partial:  # no process can tell the others a port, so each derives the same
            port = _LAUNCHER_PORTS[zlib.crc32((job_id() or "").encode()) % len(_LAUNCHER_PORTS)]
            common = {"MS_SCHED_HOST": LOOPBACK, "MS_SCHED_PORT": str(port)} | common
        else:
            common |= {"MS_SCHED_HOST": LOOPBACK, "MS_SCHED_PORT": _free_port()}
        common |= {"MS_WORKER_NUM": str(layout.size), "MS_ROLE": "MS_WORKER"}
        common.setdefault("MS_TOPO_TIMEOUT", str(round(timeout)))
        scheduler = {"MS_ROLE": "MS_SCHED"} if 0 in layout.cards else None
    if common.get("MS_SCHED_HOST") == LOOPBACK:
        common["MS_WORKER_IP"] = LOOPBACK  # or a rank listens on the host's own address

    if layout.hides_other_cards and collectives == "hccl":
        visible, own = visible_cards(), sorted(layout.cards.values())
        shown = ",".join(str(visible[card] if visible else card) for card in own)
        common = common | {"ASCEND_RT_VISIBLE_DEVICES": shown}

    def of_rank(rank: int) -> dict[str, str]:
        card = layout.own_card(rank)
        numbers = {
            "RANK_ID": rank,
            "RANK_SIZE": layout.size,
            "DEVICE_ID": card,
            "ASCEND_DEVICE_ID": card,
        }
        if "MS_ROLE" in common:
            numbers["MS_NODE_ID"] = rank
        return common | {name: str(number) for name, number in numbers.items()}

    ranks = {rank: of_rank(rank) for rank in layout.cards}
    return Rendezvous(ranks, scheduler and common | scheduler)


def _free_port() -> str:
    with socket.create_server((LOOPBACK, 0)) as server:
        return str(server.getsockname()[1])
