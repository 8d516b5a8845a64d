"""Opening the requested device, or the first usable one of its fallbacks."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace

from ropeway.conf.build import build, parameters
from ropeway.conf.job import Job
from ropeway.conf.scheduler import job_variable
from ropeway.conf.schema import DeviceConfig
from ropeway.devices import xla
from ropeway.devices.hosts.rendezvous import ALONE, Hosts
from ropeway.devices.replicas import CPU_REPLICAS
from ropeway.devices.runtime import MOST_CPU_DEVICES, start_jax
from ropeway.devices.sharding.layout import Sharding
from ropeway.devices.target import (
    DeviceAbsent,
    Program,
    Signature,
    Step,
    Target,
    TargetInfo,
    TooFewDevices,
    require,
    require_precision,
)
from ropeway.errors import UserError
from ropeway.ranges import Precision


@dataclass(frozen=True)
class Choice:
    """The device that was opened for a job, and why any earlier candidates were skipped."""

    target: Target
    device: DeviceConfig  # the config that opened the target
    requested: str
    passed_over: dict[str, str]  # why each device before the chosen one was not usable
    stands_in: bool = False  # whether a dry run uses virtual devices in place of absent ones


@dataclass(frozen=True)
class Reference:
    """The open device and the precision that a stage compares the chosen device with."""

    target: Target
    device: DeviceConfig
    precision: Precision

    @property
    def label(self) -> str:
        return self.target.info.label(self.precision)


@contextmanager
def opened(job: Job, hosts: Hosts = ALONE) -> Iterator[tuple[Choice, Reference | None]]:
    """Opens the job's device, and its reference if it has one, for the length of the block."""
    with opened_choice(job, hosts) as choice, opened_reference(job) as reference:
        yield choice, reference


@contextmanager
def opened_choice(job: Job, hosts: Hosts = ALONE) -> Iterator[Choice]:
    """Opens the job's device, or its first usable fallback, for the length of the block."""
    config = job.config
    if wanted := job.reference_to_start:  # JAX starts once, so it must suit both devices
        count = max(parallel.devices or CPU_REPLICAS for parallel in (config.parallel, wanted))
        start_jax(
            accelerators=True,
            cpu_devices=min(count, MOST_CPU_DEVICES),
            threads=config.device.threads,
        )
    choice = choose(
        job.devices,
        config.parallel.devices,
        config.train.deterministic,
        config.pipeline.allow_fallback,
        hosts,
    )
    with closing(choice.target):
        if config.parallel.shard_state:
            shard_state_on(choice.target)
        yield choice


@dataclass
class _DryTarget:
    """A wrapper that gives a target another `info`, since a user's own target may be frozen."""

    info: TargetInfo
    real: Target

    def load(self, step: Step, signature: Signature) -> Program:
        return self.real.load(step, signature)

    def peak_memory(self) -> int:
        return self.real.peak_memory()

    def close(self) -> None:
        self.real.close()


@contextmanager
def opened_for_a_dry_run(job: Job) -> Iterator[tuple[Choice, Reference | None]]:
    """Opens the job's device and reference as `opened` does, but for a dry run.

    If `parallel.devices` asks for more devices than there are, virtual CPU devices stand in.
    """
    config, count = job.config, job.config.parallel.devices or 1
    if count > 1:
        reference = job.reference_to_start
        most = max(count, (reference.devices or CPU_REPLICAS) if reference else 1)
        start_jax(accelerators=True, cpu_devices=most, threads=config.device.threads)
    with ExitStack() as stack:
        try:
            choice = stack.enter_context(opened_choice(job))
        except (DeviceAbsent, TooFewDevices) as error:
            if count == 1 or not (target := xla.stand_in(count)):
                raise
            requested = next(iter(job.devices))
            choice = Choice(target, config.device, requested, {requested: str(error)}, True)
            if config.parallel.shard_state:
                shard_state_on(target)
        real = choice.target
        dry = _DryTarget(replace(real.info, is_dry=True), real)
        yield replace(choice, target=dry), stack.enter_context(opened_reference(job))


@contextmanager
def opened_reference(job: Job) -> Iterator[Reference | None]:
    """Opens the device of `pipeline.reference` for the block, or yields None if it is unset."""
    if not ((wanted := job.config.pipeline.reference) and job.reference):
        yield None
        return
    try:
        target = open_target(job.reference, wanted.devices, job.config.train.deterministic)
        require_precision(target, wanted.precision, "pipeline.reference.precision")
    except UserError as error:
        raise UserError(f"pipeline.reference is not usable: {error}") from error
    with closing(target):
        yield Reference(target, job.reference, wanted.precision)


def open_target(
    device: DeviceConfig, replicas: int | None, deterministic: bool = False, hosts: Hosts = ALONE
) -> Target:
    """Opens one device from its config, with no fallback. The caller closes it."""
    if hosts.place.count > 1 and "hosts" not in parameters(device, "device"):
        raise UserError(
            f"{device.target} runs on one host. Choose another device, or parallel=single."
        )
    return build(
        device,
        "device",
        replicas=replicas,
        hosts=hosts,
        threads=device.threads,
        native=device.native,
        deterministic=deterministic,
    )


def shard_state_on(target: Target) -> None:
    """Makes a target shard the state of every program that it loads after this call."""
    require(target, "fsdp", "parallel=fsdp")
    target.info = replace(target.info, sharding=Sharding(target.info.replicas))


def choose(
    candidates: dict[str, DeviceConfig],
    replicas: int | None,
    deterministic: bool = False,
    may_fall_back: bool = True,
    hosts: Hosts = ALONE,
) -> Choice:
    """Opens the first candidate that is not absent, or raises `UserError` with each reason.

    `may_fall_back` only changes the advice in that error.
    """
    requested = next(iter(candidates))
    absent: dict[str, str] = {}
    for name, device in candidates.items():
        try:
            target = open_target(device, replicas, deterministic, hosts)
        except DeviceAbsent as error:
            absent[name] = str(error)
        else:
            return Choice(target, device, requested, absent)
    message = " ".join(f"device={name} is not usable: {why}" for name, why in absent.items())
    if not may_fall_back:
        raise UserError(f"{message} This pipeline accepts no fallback. Choose another device.")
    if len(candidates) == 1 and (variable := job_variable()):
        message += f" A scheduled job ({variable} is set) never falls back unasked."
    raise DeviceAbsent(f"{message} To run on the CPU instead, add device.fallback=[cpu].")
