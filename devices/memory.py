"""How much memory this machine gives a process, and refusing what cannot fit."""

from contextlib import suppress
from pathlib import Path

import psutil

from ropeway.errors import UserError


def usable_memory(root: Path = Path("/")) -> int:
    """Returns the machine's memory in bytes, or the limit of this process's container if lower."""
    limits = [psutil.virtual_memory().total]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers not in ("", "memory"):  # of cgroup version 2, and of version 1
                continue
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for group in Path(path), *Path(path).parents:
                with suppress(OSError, ValueError):  # no such file, or "max"
                    file = root / "sys/fs/cgroup" / controllers / group.relative_to("/") / name
                    limits.append(int(file.read_text()))
    return min(limits)


def bytes_text(size: float) -> str:
    """Returns a number of bytes as messages write it, such as 1.5 GiB."""
    return f"{size / 2**40:,.1f} TiB" if size >= 2**40 else f"{size / 2**30:,.1f} GiB"


def require_memory(needed: float, what: str, fix: str) -> None:
    """Refuses something that needs more bytes than this machine has."""
    if needed > (usable := usable_memory()):
        raise UserError(
            f"{what} needs about {bytes_text(needed)} of memory, and this machine has "
            f"{bytes_text(usable)}. {fix}"
        )
