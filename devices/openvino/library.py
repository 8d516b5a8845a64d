"""The one place that imports and starts OpenVINO."""

import importlib
import os
import sys
from types import ModuleType
from typing import TYPE_CHECKING

from ropeway.devices.target import DeviceAbsent
from ropeway.interpreter import environment

if TYPE_CHECKING:
    from openvino import Core


def import_openvino() -> ModuleType:
    """Imports OpenVINO without its model converter, which is unused and sends telemetry."""
    converter = "openvino.tools.ovc"
    sys.modules.setdefault(converter, None)  # type: ignore[arg-type]
    try:
        return importlib.import_module("openvino")
    except ImportError as error:
        raise DeviceAbsent(
            "OpenVINO is not installed. Run `pip install -e '.[openvino]'` in Ropeway's folder."
        ) from error
    finally:
        if sys.modules[converter] is None:
            del sys.modules[converter]


def start_core() -> "Core":
    """Returns an OpenVINO `Core` that keeps to the instruction set that oneDNN is limited to.

    OpenVINO contains oneDNN but has a limit of its own, and layer norm crashes if the two differ.
    """
    core = import_openvino().Core()
    if limit := os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA"):
        with environment({"OV_CPU_MAX_ISA": limit}):
            core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")  # reads the limit, for good
    return core
