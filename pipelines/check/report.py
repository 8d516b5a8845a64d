"""The check's report, which a user can send on."""

import ipaddress
import os
import platform
import re
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from ropeway.conf.credentials import redacted
from ropeway.errors import UserError
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.reports.formats import as_markdown

_PACKAGES = "ropeway", "jax", "jaxlib", "flax", "optax", "numpy"
# The only environment variables that are reported. None of them holds an address or a path.
_VARIABLES = (
    "ASCEND_RT_VISIBLE_DEVICES",
    "ASCEND_DEVICE_ID",
    "DEVICE_ID",
    "RANK_ID",
    "RANK_SIZE",
    "HCCL_CONNECT_TIMEOUT",
    "HCCL_EXEC_TIMEOUT",
    "CUDA_VISIBLE_DEVICES",
    "JAX_PLATFORMS",
)


@dataclass
class Section:
    """The report on one device: a line for each fact and check, and then any tables."""

    lines: dict[str, str] = field(default_factory=dict)
    tables: list[str] = field(default_factory=list)
    passes: bool = True


def write(file: Path, sections: Mapping[str, Section]) -> None:
    """Writes the report as Markdown, without secrets, addresses, folders or the host's name."""
    machine = {
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "python": platform.python_version(),
        **{name: _version(name) for name in _PACKAGES},
        **{name: os.environ[name] for name in _VARIABLES if name in os.environ},
        "rank table": "set" if os.environ.get("RANK_TABLE_FILE") else "not set",
    }
    blocks = ["# Ropeway's device report\n", _facts(machine)]
    for name, section in sections.items():
        blocks += [f"## {name}\n", _facts(section.lines), *map(_anonymous, section.tables)]
    try:
        file.write_text("\n".join(blocks), encoding="utf-8")
    except OSError as error:
        raise UserError(f"{file} cannot be written: {error.strerror}. Change --report.") from error
    terminal.say(f"\nThe report is in {file}. It holds no secrets, so you can send it to us.")


def _version(package: str) -> str:
    return next((x.version for x in metadata.distributions(name=package)), "not installed")


def _facts(facts: Mapping[str, str]) -> str:
    """Returns facts as an anonymised table. Versions are exempt, as they resemble addresses."""
    rows = [(key, text if key == "versions" else _anonymous(text)) for key, text in facts.items()]
    return as_markdown(("What", "Found"), rows)


def _anonymous(text: str) -> str:
    """Removes secrets, folders, IP addresses and the host's name from text.

    A vendor's error can quote its log, with paths and the other servers' addresses.
    """

    def without_address(match: re.Match[str]) -> str:
        with suppress(ValueError):
            ipaddress.ip_address(match[0])
            return "ADDRESS"
        return match[0]

    text, home = redacted(text), Path.home()
    if home.name:  # a container's user may have / for a home
        text = text.replace(str(home), "/HOME")
    text = re.sub(r"(?<![\w.])/+(?:[^/\s|]+/)+(?=[^/\s|])", ".../", text)
    text = re.sub(r"\d+(?:\.\d+){3}|(?<!\w)[\da-f]*:[\da-f:]*:[\da-f]+\b", without_address, text)
    return re.sub(rf"(?<![\w.]){re.escape(socket.gethostname())}(?!\w)", "HOST", text)
