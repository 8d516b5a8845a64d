"""The one place that imports OpenVINO."""

import importlib
import sys
from typing import Any

from ropeway.devices.target import DeviceAbsent


def import_openvino() -> Any:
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
