"""`devices`: which back ends are usable here, and whether they compute correctly."""

import tempfile
from collections.abc import Mapping, Sequence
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
from ropeway.pipelines.check.cases import Case, chosen
from ropeway.pipelines.check.report import Section, write
from ropeway.pipelines.check.suite import Suite
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.reports.formats import as_markdown


def main(
    composer: Composer, overrides: Sequence[str], check: bool, models: str | None, report: Path
) -> None:
    """Says which back ends are usable. With `check` it tests each, and writes a report."""
    devices, cases = every_device(composer, overrides), chosen(models.split(",") if models else ())
    is_named = "device" in map(key_of, overrides)
    start_jax(accelerators=True, cpu_devices=CPU_REPLICAS, threads=None)
    sections = {name: Section() for name in devices}
    try:
        for name, section in sections.items():
            info = _examine(name, devices[name], section, check)
            if check and info and (info.name == name or is_named):
                in_full = is_named or bool(models or info.available)
                _check(composer, devices[name], info, section, cases if in_full else {})
    finally:
        if check:
            write(report, {name: x for name, x in sections.items() if x.lines})
    if check and (broken := [name for name, section in sections.items() if not section.passes]):
        raise RunFailed(f"The check fails on {', '.join(broken)}. {report} has the details.")


def _examine(name: str, device: DeviceConfig, section: Section, check: bool) -> TargetInfo | None:
    """Says what a device is. Returns that for all its replicas, or None if it is not usable."""
    try:
        with closing(open_target(device, 1)) as target:
            info = target.info
            section.lines |= _facts(name, info)
            if check and (check_kernels := getattr(target, "check_kernels", None)):
                rows, section.lines["kernels"], section.passes = check_kernels()
                section.tables.append(as_markdown(("Operator", "Form in use", "What failed"), rows))
        # Op by op, several replicas would take minutes, and show nothing that `cpu` does not.
        if check and "data_parallel" in info.capabilities and name != "interpreter":
            with closing(open_target(device, None)) as target:
                info = target.info
    except (UserError, RunFailed) as error:
        section.lines["not usable"], section.passes = str(error), isinstance(error, DeviceAbsent)
        _show(name, f"not usable: {error}")
        return None
    for index, (key, line) in enumerate(section.lines.items()):
        _show("" if index else name, f"{key}: {line}")
    section.lines |= info.tags
    return info


def _check(
    composer: Composer,
    device: DeviceConfig,
    info: TargetInfo,
    section: Section,
    cases: Mapping[str, Case],
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        suite = Suite(
            composer, device, info, section, Path(folder), lambda k, x: _show("", f"{k}: {x}")
        )
        suite.check_replicas()
        if cases and suite.can_use_workers:
            suite.check_models(cases)
            suite.time_models(cases)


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
