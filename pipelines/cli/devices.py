"""`devices`: which back ends are usable here, and whether they compute correctly."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from ropeway.conf.composer import Composer
from ropeway.conf.overrides import key_of
from ropeway.conf.schema import DeviceConfig
from ropeway.devices.choose import open_target
from ropeway.devices.replicas import CPU_REPLICAS
from ropeway.devices.runtime import start_jax
from ropeway.devices.target import DeviceAbsent, TargetInfo
from ropeway.errors import RunFailed, UserError
from ropeway.pipelines import terminal
from ropeway.pipelines.cli import device_report
from ropeway.pipelines.cli.device_report import Section


def main(composer: Composer, overrides: Sequence[str], check: bool, report: Path) -> None:
    """Says which back ends are usable. With `check` it tests each, and writes a report."""
    devices = every_device(composer, overrides)
    start_jax(accelerators=True, cpu_devices=CPU_REPLICAS, threads=None)
    sections = {name: Section() for name in devices}
    for name, section in sections.items():
        try:
            _examine(composer, name, devices[name], section, check)
        except (UserError, RunFailed) as error:
            section.lines["not usable"] = str(error)
            section.passes = isinstance(error, DeviceAbsent)
            _show(name, f"not usable: {error}")
    if check:
        device_report.write(report, sections)
        if broken := [name for name, section in sections.items() if not section.passes]:
            raise RunFailed(f"The check fails on {', '.join(broken)}. {report} has the details.")


def _examine(
    composer: Composer, name: str, device: DeviceConfig, section: Section, check: bool
) -> None:
    with closing(open_target(device, 1)) as target:
        info = target.info
    section.lines |= _facts(name, info)
    for index, (key, line) in enumerate(section.lines.items()):
        _show("" if index else name, f"{key}: {line}")
    if check and info.name == name:
        # Op by op, several replicas would take minutes, and show nothing that `cpu` does not.
        is_parallel = "data_parallel" in info.capabilities and name != "interpreter"
        replicas = None if is_parallel else 1
        with closing(open_target(device, replicas)) as target:
            found = device_report.check(composer, name, device, target)
            section.lines |= target.info.tags | found.lines
        section.tables, section.passes = found.tables, found.passes
        for key, line in found.lines.items():
            _show("", f"{key}: {line}")


def _facts(name: str, info: TargetInfo) -> dict[str, str]:
    count = f"{info.available} × " if info.available else ""
    alias = f", as device={info.name}" if info.name != name else ""
    why = info.why_no_kernels
    facts = {
        "usable": f"{count}{info.hardware}{alias}",
        "can do": ", ".join(sorted(info.capabilities)),
        "kernels": info.kernels or (why and f"XLA's, and not the faster native ones, as {why}"),
        "versions": info.versions_text,
        "note": info.note,
    }
    return {key: line for key, line in facts.items() if line}


def _show(name: str, line: str) -> None:
    terminal.show_facts({f"{name:<13}": line})


def every_device(composer: Composer, overrides: Sequence[str]) -> dict[str, DeviceConfig]:
    """Returns the config of each `device` option, or only of those that the overrides choose.

    Each gets only the `device.*` overrides that it has a setting for.
    """
    chosen = [line.partition("=")[2] for line in overrides if key_of(line) == "device"]
    devices, applied = {}, set()
    for name in chosen or composer.groups["device"]:
        keys = {f"device.{key}" for key in composer.setting("device", [f"device={name}"])}
        lines = [x for x in overrides if key_of(x) in keys or key_of(x).split(".")[0] != "device"]
        devices[name] = composer.job([f"device={name}", *lines]).config.device
        applied.update(lines)
    composer.job([line for line in overrides if line not in applied])  # refuses a misspelt key
    return devices
