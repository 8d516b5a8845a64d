"""The target behind `device=openvino`."""

import importlib
import sys
from dataclasses import dataclass
from typing import Any

from ropeway.devices.graph.recognition import keep_whole
from ropeway.devices.graph.translate import Translation
from ropeway.devices.runtime import peak_host_memory, start_jax
from ropeway.devices.target import DeviceAbsent, Program, Signature, Step, TargetInfo
from ropeway.errors import UserError, suggest


def openvino(replicas: int | None, threads: int | None, plugin: str) -> "OpenVinoTarget":
    """Opens `device=openvino`. Raises `DeviceAbsent` if OpenVINO or the plugin is missing."""
    library = _import_quietly()
    if replicas != 1:
        raise UserError("device=openvino has one replica. Use parallel=single.")
    core, plugin = library.Core(), plugin.upper()
    known = {name.partition(".")[0] for name in core.available_devices} | {*core.available_devices}
    if plugin not in known:
        raise DeviceAbsent(f"OpenVINO finds no device.plugin={plugin}. {suggest(plugin, known)}")
    start_jax(accelerators=False, cpu_devices=1, threads=threads)
    # By default OpenVINO computes in bf16 where the CPU can, the weights' update included.
    settings: dict[str, Any] = {
        "INFERENCE_PRECISION_HINT": "f32",
        "EXECUTION_MODE_HINT": "ACCURACY",
    }
    if plugin == "CPU":
        settings["ENABLE_CPU_PINNING"] = False  # or two processes would share the first core
        if threads:
            settings["INFERENCE_NUM_THREADS"] = threads
    info = TargetInfo(
        name="openvino",
        hardware=core.get_property(plugin, "FULL_DEVICE_NAME").strip(),
        replicas=1,
        capabilities=frozenset({"fp32", "benchmark"}),
        versions={"openvino": library.__version__.partition("-")[0]},
        rewrite=keep_whole,
        tags={"openvino.plugin": plugin},
    )
    return OpenVinoTarget(info, lambda model: core.compile_model(model, plugin, settings))


def _import_quietly() -> Any:
    """Imports OpenVINO without its model converter, which is unused and sends telemetry."""
    converter = "openvino.tools.ovc"
    sys.modules.setdefault(converter, None)  # type: ignore[arg-type]
    try:
        return importlib.import_module("openvino")
    except ImportError as error:
        raise DeviceAbsent(
            "OpenVINO is not installed. Run `pip install '.[openvino]'` in Ropeway's folder."
        ) from error
    finally:
        if sys.modules[converter] is None:
            del sys.modules[converter]


@dataclass
class OpenVinoTarget:
    """A `Target` with one replica, on one of OpenVINO's plugins."""

    info: TargetInfo
    compile_model: Any

    def load(self, step: Step, signature: Signature) -> Program:
        from ropeway.devices.openvino.lowerings import LOWERINGS
        from ropeway.devices.openvino.program import OpenVinoProgram

        translation = Translation(step, signature, 1, "device=openvino", LOWERINGS)
        return OpenVinoProgram(translation, self.compile_model)

    def peak_memory(self) -> int:
        return peak_host_memory()

    def close(self) -> None:
        pass
