"""Finding how much memory a process may use and has used, and refusing work that cannot fit."""

import re
from contextlib import suppress
from pathlib import Path

import psutil

from ropeway.errors import UserError

# XLA's messages, and those that MindSpore leaves in the log of a dead rank.
_OUT_OF_MEMORY = re.compile(
    r"RESOURCE_EXHAUSTED: (Out of memory|Failed to allocate)|Out of memory allocating"
    r"|Memory not enough|memory isn't enough"
)


def usable_memory(root: Path = Path("/")) -> int:
    """Returns the machine's memory in bytes, or the limit of this process's container if lower."""
    limits = [psutil.virtual_memory().total]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers not in ("", "memory"):  # cgroup v2 has "", and v1 has "memory"
                continue
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for group in Path(path), *Path(path).parents:
                with suppress(OSError, ValueError):  # no such file, or "max"
                    file = root / "sys/fs/cgroup" / controllers / group.relative_to("/") / name
                    limits.append(int(file.read_text()))
    return min(limits)


def peak_host_memory(pid: int | None = None) -> int:
    """Returns the peak resident size of a process, by default this one, in bytes.

    Where the system records no peak, it returns the current size.
    """
    process = psutil.Process(pid)
    status = Path(f"/proc/{process.pid}/status")
    if status.exists() and (peak := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        return 1024 * int(peak[1])
    return process.memory_info().rss


def bytes_text(size: float) -> str:
    """Returns a number of bytes as messages write it, such as 1.5 GiB."""
    power = next((n for n in (4, 3, 2) if size >= 1024**n), 1)
    return f"{size / 1024**power:,.1f} {'KMGT'[power - 1]}iB"


def is_out_of_memory(error: Exception) -> bool:
    """Returns whether an error says that a back end could not allocate memory."""
    return not isinstance(error, UserError) and bool(_OUT_OF_MEMORY.search(str(error)))


def require_memory(needed: float, what: str, fix: str) -> None:
    """Raises `UserError` if `needed` is more bytes than this machine has."""
    if needed > (usable := usable_memory()):
        raise UserError(
            f"{what} needs about {bytes_text(needed)} of memory, and this machine has "
            f"{bytes_text(usable)}. {fix}"
        )
