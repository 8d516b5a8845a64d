"""A checked config, together with the choices and overrides that it was composed from."""

from dataclasses import dataclass, field, replace

from ropeway.conf.credentials import Hidden
from ropeway.conf.nested import is_users_target, targets_in
from ropeway.conf.schema import Config, DeviceConfig, ReferenceConfig
from ropeway.errors import RopewayError


@dataclass(frozen=True)
class Job:
    """One checked config, and how it was asked for."""

    config: Config
    choices: dict[str, str]  # the option chosen in each group
    overrides: tuple[str, ...]
    devices: dict[str, DeviceConfig]  # the requested device, then its fallbacks
    reference: DeviceConfig | None  # the device that pipeline.reference names
    stages: dict[str, "StageJob"] = field(default_factory=dict)  # in an order that can run
    inputs: dict[str, str] = field(default_factory=dict)  # a stage's artifact URIs, by config key
    unswept_keys: tuple[str, ...] = ()  # the keys in hydra.sweeper.params that no override sets
    hidden: Hidden = field(default_factory=Hidden)
    files: tuple[str, ...] = ()  # the config files that it was composed from
    advice: str = ""  # what was chosen for the data, and why

    @property
    def users_modules(self) -> list[str]:
        """The modules of the user's that the job's `_target_`s name."""
        targets = targets_in(self.config.model_dump(exclude={"sweep", "launcher"}))
        return sorted({str(x).rpartition(".")[0] for x in targets if is_users_target(x)})

    @property
    def reference_to_start(self) -> ReferenceConfig | None:
        """The reference device, or None if there is none or it is one CPU, which JAX always has."""
        wanted = self.config.pipeline.reference
        return None if wanted and (wanted.device, wanted.devices) == ("cpu", 1) else wanted

    def with_threads(self, threads: int | None) -> "Job":
        """Returns the job with this many CPU threads, unless it sets `device.threads` itself."""
        if threads is None or self.config.device.threads:
            return self
        devices = {
            name: x.model_copy(update={"threads": threads}) for name, x in self.devices.items()
        }
        config = self.config.model_copy(update={"device": next(iter(devices.values()))})
        return replace(self, config=config, devices=devices)


@dataclass(frozen=True)
class StageJob:
    """One stage of a pipeline: its job, the outputs it takes, and the stages it waits for."""

    job: Job  # with a placeholder for each input
    inputs: dict[str, tuple[str, str]]  # by config key: the stage and the output that fill it
    after: tuple[str, ...]
    sources: dict[str, str] = field(default_factory=dict)  # by key: the pipeline setting behind it

    def error_in_stage(self, error: RopewayError, name: str) -> RopewayError:
        """Returns the error with the stage's name, and the pipeline setting that causes it."""
        hints = [
            f"pipeline.{x} sets {key}." for key, x in self.sources.items() if key in str(error)
        ]
        return error.within(f"stage {name}", *hints)
