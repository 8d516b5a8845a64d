"""The target behind `device=openvino`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ropeway.devices.graph.recognition import keep_whole
from ropeway.devices.graph.translate import Translation
from ropeway.devices.memory import peak_host_memory
from ropeway.devices.openvino.library import import_openvino, start_core
from ropeway.devices.runtime import start_jax
from ropeway.devices.target import DeviceAbsent, Program, Signature, Step, TargetInfo
from ropeway.errors import UserError, suggest

if TYPE_CHECKING:
    from openvino import CompiledModel, Model


def openvino(replicas: int | None, threads: int | None, plugin: str) -> "OpenVinoTarget":
    """Opens `device=openvino`. Raises `DeviceAbsent` if OpenVINO or the plugin is missing."""
    library = import_openvino()
    if replicas != 1:
        raise UserError("device=openvino has one replica. Use parallel=single.")
    core, plugin = start_core(), plugin.upper()
    known = {name.partition(".")[0] for name in core.available_devices} | {*core.available_devices}
    if plugin not in known:
        raise DeviceAbsent(f"OpenVINO finds no device.plugin={plugin}. {suggest(plugin, known)}")
    start_jax(accelerators=False, cpu_devices=1, threads=threads)
    # By default OpenVINO computes in bf16 where the CPU can, the weights' update included.
    settings: dict[str, object] = {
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

    def compile_model(model: "Model") -> "CompiledModel":
        try:
            return core.compile_model(model, plugin, settings)
        except RuntimeError as error:
            if "TokenizeSnippets" not in str(error):
                raise
            # The pass that fuses elementwise operators fails on some steps, as with packed LoRA.
            return core.compile_model(model, plugin, settings | {"SNIPPETS_MODE": "DISABLE"})

    return OpenVinoTarget(info, compile_model)


@dataclass
class OpenVinoTarget:
    """A `Target` with one replica, on one of OpenVINO's plugins."""

    info: TargetInfo
    compile_model: Callable[["Model"], "CompiledModel"]

    def load(self, step: Step, signature: Signature) -> Program:
        from ropeway.devices.openvino.lowerings import LOWERINGS
        from ropeway.devices.openvino.program import OpenVinoProgram

        translation = Translation(step, signature, 1, "device=openvino", LOWERINGS)
        return OpenVinoProgram(translation, self.compile_model)

    def peak_memory(self) -> int:
        return peak_host_memory()

    def close(self) -> None:
        pass
