from collections.abc import Sequence
from contextlib import closing

from ropeway.conf.composer import Composer
from ropeway.conf.overrides import key_of
from ropeway.conf.schema import DeviceConfig
from ropeway.devices import xla
from ropeway.devices.agreement import TOLERANCES
from ropeway.devices.choose import open_target
from ropeway.devices.hosts.rendezvous import ALONE
from ropeway.devices.operators import check_operators
from ropeway.devices.replicas import CPU_REPLICAS
from ropeway.devices.runtime import start_jax
from ropeway.devices.target import DeviceAbsent, TargetInfo
from ropeway.errors import RunFailed, UserError
from ropeway.pipelines import terminal


def main(composer: Composer, overrides: Sequence[str], check: bool) -> None:
    """Runs `devices`: says which back ends are usable, and with `check` tests their operators."""
    devices = every_device(composer, overrides)
    start_jax(accelerators=True, cpu_devices=CPU_REPLICAS, threads=None)
    broken = []
    for name, device in devices.items():
        try:
            with closing(open_target(device, 1)) as target:
                info = target.info
        except UserError as error:
            _show(name, f"not usable: {error}")
            if not isinstance(error, DeviceAbsent):
                broken.append(name)
            continue
        _describe(name, info)
        if check and info.name == name and not _passes_check(device, info):
            broken.append(name)
    if check and broken:
        raise RunFailed(
            f"The check fails on {', '.join(broken)}. For the whole suite as a report, run "
            f"`{terminal.command()} pipeline=parity pipeline.steps=0 device={broken[0]}`."
        )


def _describe(name: str, info: TargetInfo) -> None:
    count = f"{info.available} × " if info.available else ""
    alias = f", as device={info.name}" if info.name != name else ""
    _show(name, f"usable: {count}{info.hardware}{alias}")
    _show("", f"can do: {', '.join(sorted(info.capabilities))}")
    for line in filter(None, [info.versions_text, info.note]):
        _show("", line)


def _show(name: str, line: str) -> None:
    terminal.show_facts({f"{name:<13}": line})


def _passes_check(device: DeviceConfig, info: TargetInfo) -> bool:
    replicas = None if "data_parallel" in info.capabilities else 1
    with closing(open_target(device, replicas)) as target:
        findings = list(
            check_operators(target, "fp32", xla.cpu(1, None, False, ALONE), "fp32", short=True)
        )
    failed = [finding for finding in findings if not finding.passes(TOLERANCES["fp32"])]
    worst = max(finding.error or 0 for finding in findings)
    _show(
        "",
        f"check: {len(findings) - len(failed)} of {len(findings)} cases pass on "
        f"{target.info.label('fp32')}; largest relative error {worst:.1e}",
    )
    for finding in failed:
        _show("", f"FAILS: {finding.operator}, {finding.variant} {finding.failure}")
    return not failed


def every_device(composer: Composer, overrides: Sequence[str]) -> dict[str, DeviceConfig]:
    """Returns the config of each `device` option, or only of those that the overrides choose.

    Each gets only the `device.*` overrides that it has a setting for.
    """
    chosen = [line.partition("=")[2] for line in overrides if key_of(line) == "device"]
    devices, applied = {}, set()
    for name in chosen or composer.groups["device"]:
        own = {f"device.{key}" for key in composer.setting("device", [f"device={name}"])}
        lines = [x for x in overrides if key_of(x) in own or key_of(x).split(".")[0] != "device"]
        devices[name] = composer.job([f"device={name}", *lines]).config.device
        applied.update(lines)
    composer.job([line for line in overrides if line not in applied])  # names a misspelt one
    return devices
