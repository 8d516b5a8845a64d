"""Opening the requested device, or the first usable one of its fallbacks."""

from dataclasses import dataclass

from ropeway.conf.build import build
from ropeway.conf.jobs import job_variable
from ropeway.conf.schema import DeviceConfig, ParallelConfig
from ropeway.devices.target import DeviceAbsent, Target
from ropeway.errors import UserError


@dataclass(frozen=True)
class Choice:
    target: Target
    requested: str
    passed_over: dict[str, str]  # why each device before the chosen one was not usable


def open_target(device: DeviceConfig, parallel: ParallelConfig) -> Target:
    return build(device, "device", replicas=parallel.devices, threads=device.threads)


def choose(candidates: dict[str, DeviceConfig], parallel: ParallelConfig) -> Choice:
    requested = next(iter(candidates))
    absent: dict[str, str] = {}
    for name, device in candidates.items():
        try:
            target = open_target(device, parallel)
        except DeviceAbsent as error:
            absent[name] = str(error)
        else:
            return Choice(target, requested, absent)
    message = " ".join(f"device={name} is not usable: {why}" for name, why in absent.items())
    if len(candidates) == 1 and (variable := job_variable()):
        message += f" A scheduled job ({variable} is set) never falls back unasked."
    raise UserError(f"{message} To run on the CPU instead, add device.fallback=[cpu].")
