"""What `devices --check` does on one device, and the report that a user can send on."""

import io
import ipaddress
import os
import platform
import re
import socket
import tempfile
from collections.abc import Mapping
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from ropeway.conf.composer import Composer
from ropeway.conf.credentials import redacted
from ropeway.conf.schema import DeviceConfig
from ropeway.devices.choose import Choice, opened_reference
from ropeway.devices.target import Target
from ropeway.errors import UserError
from ropeway.pipelines import terminal
from ropeway.pipelines.assembly.experiment import Assembly
from ropeway.pipelines.formats import as_markdown
from ropeway.pipelines.scheduling.runner import run_on
from ropeway.pipelines.stages.benchmark.measure import Request, measure_on
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.run import RunSpec

# This model has convolutions, pooling and batch norm, and so collectives in both passes.
_MODEL = "dataset=synthetic", "model=resnet_block", "model.channels=16"
_PARITY = "pipeline=parity", "pipeline.steps=2", "pipeline.operators=short"
_ROWS = 16  # of the batch, for each replica
_WARMUP, _STEPS = 3, 20
_PACKAGES = "ropeway", "jax", "jaxlib", "flax", "optax", "numpy"
# The only environment variables that are reported. None of them holds an address or a path.
_VARIABLES = (
    "ASCEND_RT_VISIBLE_DEVICES",
    "ASCEND_DEVICE_ID",
    "DEVICE_ID",
    "RANK_ID",
    "RANK_SIZE",
    "HCCL_CONNECT_TIMEOUT",
    "HCCL_EXEC_TIMEOUT",
    "CUDA_VISIBLE_DEVICES",
    "JAX_PLATFORMS",
)


@dataclass
class Section:
    """The report on one device: a line for each fact and check, and then any tables."""

    lines: dict[str, str] = field(default_factory=dict)
    tables: list[str] = field(default_factory=list)
    passes: bool = True


def check(composer: Composer, name: str, device: DeviceConfig, target: Target) -> Section:
    """Runs the operator suite, parity and a short benchmark on an open device, without a run."""
    section, overrides = Section(), [*_MODEL, f"train.batch_size={_ROWS * target.info.replicas}"]
    if check_kernels := getattr(target, "check_kernels", None):
        rows, section.lines["kernels"], section.passes = check_kernels()
        section.tables.append(as_markdown(("Operator", "Form in use", "What failed"), rows))
    for key, run_check in ("parity", _check_parity), ("benchmark", _time_steps):
        try:
            run_check(section, composer, overrides, Choice(target, device, name, {}))
        except Exception as error:  # whatever a new driver raises belongs in the report
            section.lines[key], section.passes = f"FAILS: {error}", False
    return section


def _check_parity(
    section: Section, composer: Composer, overrides: list[str], choice: Choice
) -> None:
    job = composer.job([*overrides, *_PARITY])
    with tempfile.TemporaryDirectory() as folder, opened_reference(job) as reference:
        journal = Journal.new(Path(folder))
        try:
            with redirect_stdout(io.StringIO()):
                run_on(job, RunSpec(journal, "check"), choice, reference)
        finally:
            files = [journal.artifacts / f"reports/{name}.md" for name in ("operators", "parity")]
            for file in filter(Path.exists, files):
                text = file.read_text(encoding="utf-8")
                section.tables.append(text[text.index("\n| ") + 1 :])
        worst = {key: max(points.values()) for key, points in dict(journal.history()).items()}
    label, count = choice.target.info.label("fp32"), choice.target.info.replicas
    among = f", among them an all-reduce over {count} replicas" * (count > 1)
    section.lines["operators"] = f"all {worst['operators/cases']:g} cases pass on {label}{among}"
    section.lines["parity"] = (
        f"holds for a residual block; largest relative error {worst['parity/output']:.1e} in an "
        f"output, and {worst['parity/gradient']:.1e} in a gradient"
    )


def _time_steps(section: Section, composer: Composer, overrides: list[str], choice: Choice) -> None:
    experiment, target = composer.job(overrides).config.experiment, choice.target
    size, replicas = experiment.train.batch_size, target.info.replicas
    request = Request(
        experiment, None, None, choice.device, replicas, "training", (size,), _WARMUP, _STEPS
    )
    figures = measure_on(target, request, Assembly.load(experiment)).figures
    section.lines["benchmark"] = (
        f"it trains on {figures['examples_per_second']:,.0f} examples a second at batch {size}, "
        f"after {figures['compile_seconds']:.1f} seconds of compiling"
    )


def write(file: Path, sections: Mapping[str, Section]) -> None:
    """Writes the report as Markdown, without secrets, addresses, folders or the host's name."""
    machine = {
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "python": platform.python_version(),
        **{name: _version(name) for name in _PACKAGES},
        **{name: os.environ[name] for name in _VARIABLES if name in os.environ},
        "rank table": "set" if os.environ.get("RANK_TABLE_FILE") else "not set",
    }
    blocks = ["# Ropeway's device report\n", _facts(machine)]
    for name, section in sections.items():
        blocks += [f"## {name}\n", _facts(section.lines), *map(_anonymous, section.tables)]
    try:
        file.write_text("\n".join(blocks), encoding="utf-8")
    except OSError as error:
        raise UserError(f"{file} cannot be written: {error.strerror}. Change --report.") from error
    terminal.say(f"\nThe report is in {file}. It holds no secrets, so you can send it to us.")


def _version(package: str) -> str:
    return next((x.version for x in metadata.distributions(name=package)), "not installed")


def _facts(facts: Mapping[str, str]) -> str:
    """Returns facts as an anonymised table. Versions are exempt, as they resemble addresses."""
    rows = [(key, text if key == "versions" else _anonymous(text)) for key, text in facts.items()]
    return as_markdown(("What", "Found"), rows)


def _anonymous(text: str) -> str:
    """Removes secrets, folders, IP addresses and the host's name from text.

    A vendor's error can quote its log, with paths and the other servers' addresses.
    """

    def without_address(match: re.Match[str]) -> str:
        with suppress(ValueError):
            ipaddress.ip_address(match[0])
            return "ADDRESS"
        return match[0]

    text, home = redacted(text), Path.home()
    if home.name:  # a container's user may have / for a home
        text = text.replace(str(home), "/HOME")
    text = re.sub(r"(?<![\w.])/+(?:[^/\s|]+/)+(?=[^/\s|])", ".../", text)
    text = re.sub(r"\d+(?:\.\d+){3}|(?<!\w)[\da-f]*:[\da-f:]*:[\da-f]+\b", without_address, text)
    return re.sub(rf"(?<![\w.]){re.escape(socket.gethostname())}(?!\w)", "HOST", text)
