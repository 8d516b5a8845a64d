"""Telling whether the process behind a run is alive."""

import getpass
import socket
import time
from collections.abc import Mapping

from ropeway.conf.scheduler import slurm_job, slurm_restarts

HEARTBEAT_TAG = "ropeway.heartbeat"
HEARTBEAT_SECONDS = 30
SILENCE_SECONDS = 150  # a run on another host counts as dead after this long without a heartbeat
DIED = "Its process died without a word. It was killed, or memory ran out."


def user_name() -> str:
    """Returns the user's login name, or "unknown"."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "unknown"


def whereabouts() -> dict[str, str]:
    """Returns the tags that give this process's host and Slurm job, and a heartbeat."""
    tags = {"host": socket.gethostname(), HEARTBEAT_TAG: str(round(time.time()))}
    if job := slurm_job():
        tags |= {"slurm.job": job, "slurm.restarts": str(slurm_restarts())}
    return tags


def is_here(tags: Mapping[str, str]) -> bool:
    """Returns whether a run's tags name this host."""
    return tags.get("host") == socket.gethostname()


def has_recent_heartbeat(tags: Mapping[str, str], last_heartbeat: float) -> bool:
    """Returns whether a process's last heartbeat is recent enough for it to count as alive.

    An earlier attempt of this Slurm job is always dead, as Slurm ends it before starting the next.
    """
    if tags.get("slurm.job", "") == slurm_job() and int(tags["slurm.restarts"]) < slurm_restarts():
        return False
    return time.time() - last_heartbeat < SILENCE_SECONDS
