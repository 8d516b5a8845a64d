from pathlib import Path
from typing import NoReturn

from ropeway.devices.target import DeviceAbsent
from ropeway.errors import UserError


def ascend() -> NoReturn:
    if not any(Path("/dev").glob("davinci[0-9]*")):
        raise DeviceAbsent("this machine has no Ascend NPU (no /dev/davinciN).")
    raise UserError("This release cannot train on Ascend NPUs. Use device=cpu.")
