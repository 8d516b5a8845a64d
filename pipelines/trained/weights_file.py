"""Trained weights as one safetensors file, whose header says how to use them."""

import json
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from pydantic import BaseModel, Field

from ropeway.conf.credentials import redacted, restored
from ropeway.conf.schema import Component, DatasetConfig, LoraConfig
from ropeway.errors import UserError, shape_text
from ropeway.pipelines.data.loading import TrainedWith
from ropeway.pipelines.data.preprocessing import Preprocessing
from ropeway.pipelines.data.source import fields_of, map_fields
from ropeway.pipelines.data.splits import Dataset, shapes_text
from ropeway.pipelines.data.tables.encoding import Encoding
from ropeway.pipelines.data.text.tokenizer import Tokenizer
from ropeway.pipelines.migrations.runs import CLASSIFICATION
from ropeway.pipelines.tasks.task import Facts
from ropeway.pipelines.trained import adapters
from ropeway.pipelines.trained.base import NO_BASE, Base, sha256
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.state import Arrays, Weights

FILE_NAME = "weights.safetensors"
BASE_FILE = "base.safetensors"  # the frozen weights of a model with adapters
# Format 1 had no task, as every model classified one array. 2 had no table, and 3 no adapters.
FORMAT = 4
HEADER_KEY = "ropeway"

BaseFile = Callable[[], AbstractContextManager[Path]]


class Header(BaseModel):
    """All that is needed to rebuild the network and the task without the data."""

    format: int = FORMAT
    model: Component
    preprocessing: Preprocessing | dict[str, Preprocessing]
    output_size: int
    class_names: tuple[str, ...]
    label_names: tuple[str, ...] = ()
    task: Component = Component(_target_=CLASSIFICATION)
    facts: Facts = {}  # what the task measured and calibrated
    table: Encoding | None = None  # how a table's columns become the stored inputs
    lora: LoraConfig | None = None
    tokenizer: Tokenizer | None = Field(None, exclude=True)

    @property
    def output_names(self) -> tuple[str, ...]:
        return self.class_names or self.label_names

    @property
    def without_adapters(self) -> "Header":
        return self.model_copy(update={"lora": None})


@dataclass(frozen=True, eq=False)
class StoredWeights:
    """The contents of a weights file, in memory."""

    header: Header
    arrays: dict[str, np.ndarray]
    base_names: frozenset[str] = frozenset()  # the frozen arrays under any adapters

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.arrays.values())

    @property
    def trained_with(self) -> TrainedWith:
        """What a reader needs in order to encode new data as the training data was."""
        header = self.header
        levels = getattr(header.preprocessing, "levels", None)
        return TrainedWith(header.table, levels, header.tokenizer)

    def merged(self) -> "StoredWeights":
        """Returns the same model with its adapters merged into the kernels."""
        if not (lora := self.header.lora):
            return self
        return StoredWeights(self.header.without_adapters, adapters.merged(self.arrays, lora.scale))

    def weights(self, network: Network) -> Weights:
        """Returns the arrays as the network's weights, and refuses them if they do not fit."""
        require_fit(
            self.arrays,
            network.shapes.arrays,
            f"The weights no longer fit {self.header.model.target}",
            "Use the code that the run recorded.",
        )
        return network.shapes.with_values(self.arrays)

    def header_for(self, measured: Facts, fixed: Collection[str], output_size: int) -> Header:
        """Returns the header to use with data on which the task has measured these facts.

        The stored facts override the measured ones. Data is refused if it differs in its number of
        outputs or in a fact that `fixed` names.
        """
        header = self.header
        _require_same("number of outputs", output_size, header.output_size)
        for name in fixed:
            _require_same(f"list of {name}", measured[name], header.facts[name])
        return header.model_copy(update={"facts": measured | header.facts})

    def dataset_settings(self, dataset: DatasetConfig) -> DatasetConfig:
        """Returns the dataset's settings, changed to read files as the training data was read."""
        stored = self.header.preprocessing
        if isinstance(stored, dict):
            return dataset
        dataset = dataset.model_copy(update={"input_kind": stored.kind})
        if self.header.tokenizer and dataset.options.get("context", 0) is None:
            return dataset.model_copy(update={"context": stored.stored_shape[0]})
        if len(stored.stored_shape) != 3 or "fit" not in dataset.options:
            return dataset
        height, width, channels = stored.stored_shape
        return dataset.model_copy(
            update={"image_size": (height, width), "channels": channels, "fit": stored.fit}
        )

    def check_data(self, data: Dataset) -> None:
        """Refuses data that the network would misread."""
        header, source, stored = self.header, data.source, self.header.preprocessing
        shapes = map_fields(lambda x: x.stored_shape, stored)
        first = next(iter(fields_of(stored).values()))
        comparisons: dict[str, tuple[object, object]] = {
            "kind of inputs": (_kind_of_inputs(source.table), _kind_of_inputs(header.table)),
            "example shape": (shapes_text(data.example_shape), shapes_text(shapes)),
            "largest stored value": (f"{source.max_value:g}", f"{first.max_value:g}"),
            "class list": (source.class_names, header.class_names),
        }
        if source.columns and first.columns and not (source.table and header.table):
            comparisons["column order"] = source.columns, first.columns
        if source.label_names and header.label_names:
            comparisons["list of labels"] = source.label_names, header.label_names
        for what, pair in comparisons.items():
            _require_same(what, *pair)


def _kind_of_inputs(table: Encoding | None) -> str:
    return "a table with words, dates or gaps" if table and not table.is_identity else "numbers"


def _require_same(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise UserError(
            f"The dataset's {what} is {str(found)[:120]}, and from_run was trained with "
            f"{str(wanted)[:120]}. Use data of the same kind."
        )


def as_stored(facts: Facts) -> Facts:
    """Returns a task's facts as plain JSON values, as a weights file gives them back."""
    return json.loads(json.dumps(facts, default=lambda x: np.asarray(x).tolist()))


def require_fit(found: Arrays, wanted: Arrays, verdict: str, fix: str) -> None:
    """Refuses arrays whose names or shapes are not the wanted ones, and lists them."""

    def size(among: Arrays, name: str) -> str:
        return shape_text(among[name].shape) if name in among else "absent"

    if misfits := [
        f"  {name} is {size(found, name)} in the file and {size(wanted, name)} in the model"
        for name in sorted(wanted.keys() | found.keys())
        if size(found, name) != size(wanted, name)
    ]:
        raise UserError("\n".join([f"{verdict}:", *misfits, fix]))


def save(file: Path, header: Header, weights: Weights, base: Base = NO_BASE) -> None:
    """Writes the weights with their header. It leaves out the base, which `save_base` writes."""
    fields = redacted(header.model_dump(mode="json"))
    # The tokenizer is not redacted, as some tokens look like pieces of a URL with a password.
    fields |= {"tokenizer": header.tokenizer and asdict(header.tokenizer), "base": base.sha256}
    _write(file, base.removed_from(weights).arrays, {HEADER_KEY: json.dumps(fields)})


def save_base(file: Path, base: Base) -> None:
    """Writes the frozen weights under adapters, each array in bfloat16 if that loses no bit."""

    def narrowed(x: np.ndarray) -> np.ndarray:
        is_narrow = x.dtype == np.float32 and not (x.view(np.uint32) & 0xFFFF).any()
        return x.astype(jnp.bfloat16, order="C") if is_narrow else x

    _write(file, {name: narrowed(x) for name, x in base.weights.arrays.items()}, None)


def _write(file: Path, arrays: Arrays, metadata: dict[str, str] | None) -> None:
    in_order = {name: np.asarray(x, order="C") for name, x in arrays.items()}
    file.unlink(missing_ok=True)  # an existing file may be hard-linked into a served model
    file.write_bytes(safetensors.numpy.save(in_order, metadata))


def load(file: Path, base_file: BaseFile | None = None) -> StoredWeights:
    """Reads a weights file of the current format or an earlier one.

    For a model with adapters, `base_file` provides the file with the frozen weights. By default
    that file lies beside `file`.
    """
    try:
        with safetensors.safe_open(file, "numpy") as stored:
            fields = json.loads(stored.metadata()[HEADER_KEY])
        arrays = safetensors.numpy.load_file(file)
    except safetensors.SafetensorError as error:
        raise UserError(f"The run's {FILE_NAME} is damaged: {error}.") from error
    if fields["format"] > FORMAT:
        raise UserError(f"The run's {FILE_NAME} has format {fields['format']}. Upgrade Ropeway.")
    if fields["format"] == 1:
        is_flat = len(fields["preprocessing"]["stored_shape"]) == 1
        fields["preprocessing"]["kind"] = "features" if is_flat else "image"
        fields |= {"format": FORMAT, "output_size": len(fields["class_names"])}
    tokenizer, base_sha256 = fields.pop("tokenizer", None), fields.pop("base", None)
    header = Header(**restored(fields), tokenizer=tokenizer and Tokenizer(**tokenizer))
    base = {}
    if header.lora:
        with base_file() if base_file else nullcontext(file.with_name(BASE_FILE)) as found:
            base = _base_arrays(found, base_sha256)
    return StoredWeights(header, base | arrays, frozenset(base))


def _base_arrays(file: Path, expected: str) -> Arrays:
    arrays = {}
    with suppress(OSError, safetensors.SafetensorError):
        arrays = read_widened(file)
    if sha256(Weights(arrays, {})) != expected:
        raise UserError(
            f"The adapters in {FILE_NAME} need the {BASE_FILE} with the hash {expected[:12]}, "
            "which is absent, damaged or another. Put their run's own beside them."
        )
    return arrays


def read_widened(file: Path) -> Arrays:
    """Returns a safetensors file's arrays, with those in half precision as float32.

    Each array is converted as it is read, so that the model is never in memory in both types.
    """

    def widened(x: np.ndarray) -> np.ndarray:
        return x.astype(np.float32) if x.dtype in (jnp.bfloat16, np.float16) else x

    with safetensors.safe_open(file, "numpy") as stored:
        return {name: widened(stored.get_tensor(name)) for name in stored.keys()}  # noqa: SIM118


def is_finite(weights: Weights) -> bool:
    """Returns whether every weight is finite."""
    return all(np.isfinite(x).all() for x in weights.arrays.values())
