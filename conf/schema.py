"""The type and range of every setting. The defaults stand in the YAML files."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from annotated_types import Ge, Gt, Le
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    model_validator,
)

from ropeway.conf.nested import is_users_target
from ropeway.conf.paths import (
    SourceKind,
    absolute,
    anchored_dataset,
    anchored_weights,
    checked_pretrained,
    kind_of_source,
)
from ropeway.conf.tags import NOTE_TAG, checked_tags
from ropeway.conf.uris import checked_address, checked_store_uri
from ropeway.errors import UserError
from ropeway.ranges import (
    Count,
    Direction,
    Fraction,
    InputKind,
    Natural,
    NonNegative,
    Positive,
    Precision,
    Scaling,
    Seed,
)

INITIAL, AVERAGE = "initial", "average"  # the teachers that are the run's own model
REFERENCE = "reference"  # the teacher of `task=preference`
_PREFERENCE = "ropeway.pipelines.tasks.preference.Preference"
# A user's own metric may not take one of these names.
_RESERVED_METRICS = ("loss", "accuracy", "macro_f1", "balanced_accuracy", "examples")
# The targets for which timm or transformers build the module: that of `model=torch`, and timm's.
TORCH = "ropeway.models.pytorch.published.create"
TIMM = ("timm.create_model", "timm.models.create_model")
OF_LIBRARIES = (TORCH, *TIMM)
NO_USUAL_WEIGHTS = (
    "model.pretrained=true, but this model has no usual weights. "
    "Give a Hugging Face name, a .safetensors file or a RUN."
)


def _listed(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else [value]


def _without_nulls(value: Any) -> Any:
    return {k: x for k, x in value.items() if x is not None} if isinstance(value, dict) else value


def _paired(value: object) -> object:
    return [value, value] if isinstance(value, int) else value


def _by_input(kind: Any) -> BeforeValidator:
    """Checks one value, or a dict with one for each input. A union would report both's errors."""

    def checked(value: object) -> object:
        expected = dict[str, kind] if isinstance(value, dict) else kind | None
        return TypeAdapter(expected, config={"allow_inf_nan": False}).validate_python(value)

    return BeforeValidator(checked)


OneOrMore = BeforeValidator(_listed)
DeviceCount = Annotated[Count, Le(8192)]
Side = Annotated[Count, Le(4096)]
Size = Annotated[tuple[Side, Side], BeforeValidator(_paired)]
Means = Annotated[tuple[float, ...], OneOrMore]
Deviations = Annotated[tuple[Positive, ...], OneOrMore]
WeightsSource = Annotated[str, AfterValidator(anchored_weights)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,200}$")]


class Settings(BaseModel):
    """The base of every config section: frozen, and by default refusing unknown keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )


class Component(Settings):
    """A config section that names a function or class in `_target_`.

    Keys beyond the fields are that target's arguments.
    """

    model_config = ConfigDict(extra="allow", serialize_by_alias=True)
    target: str = Field(alias="_target_")

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class DatasetConfig(Component):
    """The settings of `dataset`: the reader, the splits and the preprocessing.

    The settings that every dataset has are attributes, and the reader's own are in `options`.

    Example:
        >>> experiment.dataset.val_fraction, experiment.dataset.target.rpartition(".")[2]
        (0.1, 'load')
    """

    limit: Count | None
    val_fraction: Fraction
    test_fraction: Fraction
    split_seed: Seed
    image_size: Annotated[Size | dict[str, Size] | None, _by_input(Size)]
    mean: Annotated[Means | dict[str, Means] | None, _by_input(Means)]
    std: Annotated[Deviations | dict[str, Deviations] | None, _by_input(Deviations)]
    skip_unreadable: bool
    normalize: bool | None = None
    input_kind: InputKind | None = None
    scaling: Scaling = "standard"
    infer_splits: bool = True
    join_splits: bool = False
    pack: bool | None = None
    text_length: Annotated[int, Ge(4), Le(2**16)] | None = None
    reading_threads: Annotated[Count, Le(256)] = 1
    fingerprint: str | None = None
    folds: Annotated[int, Ge(2), Le(1000)] | None = None
    fold: Natural | None = None

    @model_validator(mode="after")
    def _fold_is_among_the_folds(self) -> Self:
        if self.folds is None and self.fold is not None:
            raise UserError(f"dataset.fold={self.fold} needs dataset.folds. Add dataset.folds=5.")
        if self.folds is not None and self.fold not in range(self.folds):
            raise UserError(
                f"dataset.folds={self.folds} needs a dataset.fold from 0 to {self.folds - 1}. "
                f"To run them all, use -m 'dataset.fold=range({self.folds})'."
            )
        return self

    @model_validator(mode="before")
    @classmethod
    def _anchor_paths(cls, values: object) -> object:
        return anchored_dataset(values)


class LoraConfig(Settings):
    """The settings of `model.lora`: low-rank adapters, which train instead of the weights."""

    rank: Annotated[Count, Le(4096)] | None = None
    alpha: Positive | None = None
    layers: Annotated[tuple[str, ...], OneOrMore, Field(min_length=1)] = ("*",)
    tokens: Annotated[tuple[Natural, ...] | None, OneOrMore] = None
    base_dtype: Literal["float32", "bfloat16", "float16"] | None = None

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha and self.rank else 1.0

    @model_validator(mode="after")
    def _has_a_rank(self) -> Self:
        if self.rank is None and (self.alpha or self.tokens or self.layers != ("*",)):
            raise UserError("model.lora has settings, and no rank. Add model.lora.rank=8.")
        return self


class ModelConfig(Component):
    """The settings of `model`: the architecture, its pretrained weights and what is trained."""

    pretrained: Annotated[bool | str | None, AfterValidator(checked_pretrained)]
    usual_weights: str | tuple[str, ...] | None
    freeze: Annotated[tuple[str, ...] | None, OneOrMore]
    lr_scale: Annotated[dict[str, NonNegative] | None, BeforeValidator(_without_nulls)]
    lora: LoraConfig = LoraConfig()

    @model_validator(mode="after")
    def _has_usual_weights(self) -> Self:
        # The user's own constructor may take `pretrained` itself.
        if self.pretrained is True and not (self.usual_weights or is_users_target(self.target)):
            raise UserError(NO_USUAL_WEIGHTS)
        return self

    @property
    def source(self) -> str | None:
        """The file, name on the hub or run whose weights the model starts from, if any."""
        if self.pretrained is True:
            return anchored_weights(_listed(self.usual_weights)[0]) if self.usual_weights else None
        return self.pretrained or None

    @property
    def source_kind(self) -> SourceKind | None:
        return kind_of_source(self.source) if self.source else None

    @property
    def architecture(self) -> Component:
        return Component(_target_=self.target, **self.options)


class AugmentConfig(Settings):
    """The settings of `augment`: the random changes to training batches."""

    crop: Natural
    flip: bool
    rotate: Annotated[NonNegative, Le(180)]
    jitter: Fraction
    cutout: Natural
    own: dict[Name, Component]
    mixup: NonNegative


class OptimizerConfig(Component):
    """The settings of `optimizer`."""

    lr: NonNegative
    weight_decay: NonNegative
    clip_norm: Positive | None


class ScheduleConfig(Component):
    """The settings of `schedule`, which varies the learning rate over the steps."""

    warmup_steps: Natural
    horizon: Count | None


class MetricConfig(Component):
    """One entry of `metrics`: a user's metric function, and which way it is better."""

    best: Direction = "max"


class TrainConfig(Settings):
    """The settings of `train`."""

    epochs: Count
    steps: Count | None
    min_steps: Count | None = None
    batch_size: Count
    accumulate: Count
    precision: Precision
    sync_batch_norm: bool = True
    label_smoothing: Fraction
    class_weights: Literal["balanced"] | tuple[NonNegative, ...] | None
    sampling: Literal["shuffled", "balanced"]
    ema: Fraction | None
    monitor: str | None
    patience: Count | None
    min_delta: NonNegative
    validate_every: Count | None
    validate_first: bool = False
    remeasure: bool = False
    keep: Literal["best", "last"] | None = None
    calibration_from: str | None = None
    rivals: bool = True
    importance: bool = True
    allow_inexact: bool = False
    log_every: Count
    log_grad_norm: bool = True
    checkpoint_every: Count | None
    checkpoint_seconds: Positive
    checkpoints_kept: Annotated[int, Ge(2)]  # one to fall back on
    deterministic: bool
    data_on_device: bool | None = None

    @property
    def microbatch_size(self) -> int:
        """The number of examples that all devices together hold at once."""
        return max(1, self.batch_size // self.accumulate)


class DebugConfig(Settings):
    """The settings of `debug`: ways to find a fault quickly."""

    quick: bool = False
    overfit: bool = False
    nans: bool = False


class DeviceConfig(Component):
    """The settings of `device`: the back end, its fallbacks and its CPU threads."""

    fallback: Annotated[tuple[str, ...] | None, OneOrMore]
    threads: Annotated[Count, Le(4096)] | None
    native: bool = False


class ParallelConfig(Settings):
    """The settings of `parallel`: how many devices and hosts, and where the hosts meet."""

    devices: DeviceCount | None
    hosts: Annotated[Count, Le(1024)] | None
    host_index: Natural | None
    coordinator: Annotated[str, AfterValidator(checked_address)] | None
    timeout: Annotated[float, Ge(5), Le(86_400)]
    shard_state: bool = False


class LauncherConfig(Component):
    """The settings of `launcher`, which starts the workers of a sweep or a pipeline."""

    remote: bool
    retries: Natural


class SweepConfig(Component):
    """The settings of `sweep`: how trials are chosen, and how many run at once."""

    workers: Annotated[Count, Le(1024)] | None
    rerun: bool


class TrackingConfig(Settings):
    """The settings of `tracking`: the MLflow store, and the folder for runs' journals."""

    uri: Annotated[str, AfterValidator(checked_store_uri)]
    experiment: Annotated[str, Field(min_length=1, max_length=250)]
    run_name: Name | None
    dir: Annotated[Path, AfterValidator(absolute)]
    git_diff: bool
    trust: Annotated[tuple[Literal["code", "edits", "data"], ...], OneOrMore] = ()
    wait: Annotated[float, Gt(0), Le(86_400)]
    tags: Annotated[dict[str, str], BeforeValidator(checked_tags)] = {}
    note: Annotated[str, Field(max_length=5000)] | None = None
    system_metrics: Annotated[bool, BeforeValidator(lambda given: given or False)] = False

    @property
    def run_tags(self) -> dict[str, str]:
        """The user's tags and note, as MLflow stores them."""
        return self.tags | ({NOTE_TAG: self.note} if self.note else {})


class ReferenceConfig(Settings):
    """The settings of `pipeline.reference`: the device that a stage compares results with."""

    device: str
    devices: DeviceCount | None
    precision: Precision


class Wiring(Settings):
    """A stage's place in a pipeline. Keys beyond the fields are its `_target_` and settings."""

    model_config = ConfigDict(extra="allow")
    use: Name | None = None  # a pipeline of one stage, in place of a `_target_`
    inputs: dict[str, str] = {}  # a setting, and the STAGE.OUTPUT that it is given
    after: Annotated[tuple[Name, ...], OneOrMore] = ()  # stages that must succeed first
    overrides: dict[str, Any] = {}  # as on the command line, for this stage alone


class PipelineConfig(Settings):
    """The settings of `pipeline`: its stages, and how they are run.

    Keys beyond the fields are the settings of its only stage, or values for several to share.
    """

    model_config = ConfigDict(extra="allow")
    stages: Annotated[dict[Name, dict[str, Any]], Field(min_length=1, max_length=100)]
    reference: ReferenceConfig | None = None  # for stages that compare two devices
    dry_run: bool
    allow_fallback: bool
    from_run_replaces: Name | None
    winner_only: bool = False

    @property
    def is_staged(self) -> bool:
        """Whether its stages are jobs of their own, under a parent run."""
        first = next(iter(self.stages.values()))
        return (
            len(self.stages) > 1
            or "_target_" not in first
            or bool(first.keys() & Wiring.model_fields)
        )

    @property
    def stage(self) -> Component:
        """The only stage of a pipeline that is not staged."""
        (stage,) = self.stages.values()
        return Component(**(self.model_extra or {}) | stage)


class Experiment(Settings):
    """The settings that say what is computed, but not where it runs or is recorded.

    They are checked and frozen, and have the same names as on the command line.

    Example:
        >>> experiment.seed, experiment.train.batch_size
        (0, 32)
    """

    seed: Seed
    train: TrainConfig
    dataset: DatasetConfig
    augment: AugmentConfig
    model: ModelConfig
    optimizer: OptimizerConfig
    schedule: ScheduleConfig
    objective: Component
    metrics: dict[Name, MetricConfig]
    task: Component = Component(_target_="ropeway.pipelines.tasks.auto.Auto")
    teachers: Annotated[dict[Name, WeightsSource], BeforeValidator(_without_nulls)] = {}
    optimizers: dict[Name, dict[str, Any]] = {}
    debug: DebugConfig = DebugConfig()

    @model_validator(mode="before")
    @classmethod
    def _preference_has_a_teacher(cls, values: Any) -> Any:
        if isinstance(task := values.get("task"), dict) and task.get("_target_") == _PREFERENCE:
            given = _without_nulls(values.get("teachers") or {})
            return values | {"teachers": {REFERENCE: INITIAL} | given}
        return values

    @model_validator(mode="after")
    def _metrics_have_their_own_names(self) -> Self:
        if taken := sorted(self.metrics.keys() & _RESERVED_METRICS):
            raise UserError(f"metrics.{taken[0]} has a built-in metric's name. Choose another.")
        return self


class Config(Experiment):
    """The whole config: an experiment, its pipeline, where it runs and where it is recorded."""

    from_run: str | None
    input: Annotated[Path, AfterValidator(absolute)] | None
    callbacks: dict[Name, Component]
    device: DeviceConfig
    parallel: ParallelConfig
    pipeline: PipelineConfig
    sweep: SweepConfig
    launcher: LauncherConfig
    tracking: TrackingConfig
    vars: dict[str, Any] = {}

    @property
    def experiment(self) -> Experiment:
        return Experiment(**{name: getattr(self, name) for name in Experiment.model_fields})
