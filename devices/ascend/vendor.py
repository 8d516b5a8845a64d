"""Detecting Ascend cards, their driver, the CANN toolkit and a Python with MindSpore."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from ropeway.devices.ascend.layout import visible_cards
from ropeway.devices.target import DeviceAbsent
from ropeway.errors import UserError

ROOT = Path("/")
WORKER = Path(__file__).resolve().parent / "worker"
_OWN_ENVIRONMENT = Path(".venv-mindspore/bin/python")  # which `make mindspore` builds
_HUAWEI, _ACCELERATOR_CLASS = "0x19e5", "0x1200"  # on the PCI bus
_PROBE_SECONDS = 300


def require_driver() -> None:
    """Raises `DeviceAbsent` without an Ascend NPU, and `UserError` if one lacks its driver."""
    if any((ROOT / "dev").glob("davinci[0-9]*")):
        if not (ROOT / "dev/davinci_manager").exists():
            raise UserError(
                "This machine has Ascend NPUs, but no /dev/davinci_manager. "
                "Reload the driver, or pass that device to the container."
            )
        return
    for device in (ROOT / "sys/bus/pci/devices").glob("*"):
        is_accelerator = _text(device / "class").startswith(_ACCELERATOR_CLASS)
        if is_accelerator and _text(device / "vendor") == _HUAWEI:
            raise UserError(
                f"An Ascend NPU is on the PCI bus ({device.name}), but there is no /dev/davinciN. "
                "Load its driver (check with `npu-smi info`), or pass the card to the container."
            )
    raise DeviceAbsent("this machine has no Ascend NPU (no /dev/davinciN).")


def physical_cards(count: int | None = None) -> list[int]:
    """Returns the server's own number of each card that this process sees, in the driver's order.

    A container has only some of the server's cards, and the driver counts those from 0. `count` is
    how many MindSpore finds, if that is known.
    """
    files = (file.name.removeprefix("davinci") for file in (ROOT / "dev").glob("davinci[0-9]*"))
    present, visible = sorted(int(name) for name in files if name.isdecimal()), visible_cards()
    if visible is None:
        return present if count in (None, len(present)) else list(range(count or 0))
    if visible[-1] >= len(present):
        raise UserError(
            f"ASCEND_RT_VISIBLE_DEVICES names card {visible[-1]}, but there are {len(present)} "
            "here. Count them from 0, in a container too."
        )
    return [present[card] for card in visible]


def find_python(python: str | None, *, has_cards: bool = False) -> tuple[str, dict[str, str]]:
    """Returns the path of a Python that has MindSpore, and the versions installed there.

    With `has_cards`, Ropeway's own MindSpore environment is tried last, because only the vendor's
    installation matches the machine's CANN.
    """
    if python is not None:
        if not (found := shutil.which(Path(python).expanduser())):
            raise UserError(f"device.python={python} is not a program. Give the path of a Python.")
        candidates = [found]
    else:
        folders = Path.cwd(), WORKER.parents[2]
        own = [folder / _OWN_ENVIRONMENT for folder in folders]
        others = [Path(sys.executable), *(Path(x) / "python3" for x in os.get_exec_path())]
        names = [*others, *own] if has_cards else [*own, *others]
        candidates = [str(name) for name in dict.fromkeys(names) if os.access(name, os.X_OK)]
    for candidate in candidates:
        # A virtual environment's Python is a symlink that must not be resolved.
        candidate = str(Path(candidate).absolute())
        if "versions" in (facts := _probe(candidate)):
            return candidate, facts["versions"]
    if python is not None:
        cause = f"has no {facts['missing']}" if "missing" in facts else f"fails: {facts['log']}"
        raise UserError(f"device.python={python} {cause}. Give a Python with MindSpore and NumPy.")
    raise DeviceAbsent(
        "no Python with MindSpore was found. Run `make mindspore`, or set device.python."
    )


def ask_npus(python: str, card: int) -> dict[str, Any]:
    """Returns the number of visible cards, the chip's name and the vendor's versions."""
    facts = _probe(python, str(card))
    if "count" not in facts:
        cause = "cannot load the CANN toolkit" if "missing" in facts else f"cannot open card {card}"
        raise UserError(
            f"This machine has Ascend NPUs, but MindSpore in {python} {cause}. Install the CANN "
            "release that this MindSpore needs, and run `source /usr/local/Ascend/ascend-toolkit/"
            f"set_env.sh`. MindSpore said: {facts['log']}"
        )
    toolkit = Path(
        os.environ.get("ASCEND_HOME_PATH", ROOT / "usr/local/Ascend/ascend-toolkit/latest")
    )
    files = {
        "cann": toolkit / "compiler/version.info",
        "ascend_driver": ROOT / "usr/local/Ascend/driver/version.info",
    }
    for name, file in files.items():
        match = re.search(r"^Version=(\S+)", _text(file), re.MULTILINE)
        facts["versions"][name] = match[1] if match else "unknown"
    return facts


def _probe(python: str, *arguments: str) -> dict[str, Any]:
    command = [python, str(WORKER / "probe.py"), *arguments]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_PROBE_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return {"log": str(error)}
    answers = [line for line in done.stdout.splitlines() if line.startswith('{"')]
    log = " ".join(done.stderr.split())[-400:] or "no answer"
    return {"log": log} | (json.loads(answers[-1]) if answers else {})


def _text(file: Path) -> str:
    return file.read_text(errors="replace").strip() if file.is_file() else ""
