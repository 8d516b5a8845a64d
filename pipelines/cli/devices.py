from collections.abc import Sequence
from contextlib import closing

from ropeway.conf.composer import Composer
from ropeway.conf.overrides import key_of
from ropeway.conf.schema import DeviceConfig, ParallelConfig
from ropeway.devices.choose import open_target
from ropeway.devices.runtime import start_jax
from ropeway.errors import UserError
from ropeway.pipelines import terminal


def main(composer: Composer, overrides: Sequence[str]) -> None:
    devices = every_device(composer, overrides)
    start_jax(accelerators=True, cpu_devices=1, threads=None)
    for name, device in devices.items():
        try:
            with closing(open_target(device, ParallelConfig(devices=1))) as target:
                info = target.info
        except UserError as error:
            lines = [f"not usable: {error}"]
        else:
            count = f"{info.available} × " if info.available else ""
            lines = [
                f"usable: {count}{info.hardware}"
                + f", as device={info.name}" * (info.name != name),
                "can do: " + ", ".join(sorted(info.capabilities)),
                ", ".join(f"{package} {version}" for package, version in info.versions.items()),
                *filter(None, [info.note]),
            ]
        for index, line in enumerate(lines):
            terminal.show_facts({f"{name if index == 0 else '':<13}": line})


def every_device(composer: Composer, overrides: Sequence[str]) -> dict[str, DeviceConfig]:
    """Each option of the group, with those overrides that it has a setting for."""
    chosen = [line.partition("=")[2] for line in overrides if key_of(line) == "device"]
    devices, applied = {}, set()
    for name in chosen or composer.groups["device"]:
        own = {f"device.{key}" for key in composer.setting("device", [f"device={name}"])}
        lines = [x for x in overrides if key_of(x) in own or key_of(x).split(".")[0] != "device"]
        devices[name] = composer.job([f"device={name}", *lines]).config.device
        applied.update(lines)
    composer.job([line for line in overrides if line not in applied])  # names a misspelt one
    return devices
