"""Trained weights as one safetensors file, whose header says how to use them."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy
from pydantic import BaseModel

from ropeway.conf.credentials import redacted, restored
from ropeway.conf.schema import Component, DatasetConfig
from ropeway.errors import UserError, shape_text
from ropeway.pipelines.data.preprocessing import Preprocessing
from ropeway.pipelines.data.splits import Dataset
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.state import Arrays, Weights
from ropeway.ranges import Precision

FILE_NAME = "weights.safetensors"
FORMAT = 1
HEADER_KEY = "ropeway"


class Header(BaseModel):
    format: int = FORMAT
    model: Component
    preprocessing: Preprocessing
    class_names: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class StoredWeights:
    header: Header
    arrays: dict[str, np.ndarray]

    def network(self, precision: Precision) -> Network:
        header = self.header
        network = Network(header.model, header.preprocessing, header.class_names, precision)
        require_fit(
            self.arrays,
            network.shapes.arrays,
            f"The weights no longer fit {header.model.target}",
            "Use the code that the run recorded.",
        )
        return network

    def weights(self, network: Network) -> Weights:
        return network.shapes.filled(self.arrays)

    def reading(self, dataset: DatasetConfig) -> DatasetConfig:
        """So that image files are decoded as the training data was."""
        stored = self.header.preprocessing
        if len(stored.stored_shape) != 3 or "fit" not in dataset.options:
            return dataset
        height, width, channels = stored.stored_shape
        return dataset.model_copy(
            update={"image_size": (height, width), "channels": channels, "fit": stored.fit}
        )

    def check_data(self, data: Dataset) -> None:
        """Refuse data that the network would misread."""
        stored = self.header.preprocessing
        comparisons: dict[str, tuple[object, object]] = {
            "example shape": (shape_text(data.example_shape), shape_text(stored.stored_shape)),
            "largest stored value": (f"{data.source.max_value:g}", f"{stored.max_value:g}"),
            "class list": (data.source.class_names, self.header.class_names),
        }
        if data.source.columns and stored.columns:
            comparisons["column order"] = data.source.columns, stored.columns
        for what, (found, wanted) in comparisons.items():
            if found != wanted:
                raise UserError(
                    f"The dataset's {what} is {str(found)[:120]}, and from_run was trained with "
                    f"{str(wanted)[:120]}. Use data of the same kind."
                )


def require_fit(found: Arrays, wanted: Arrays, verdict: str, fix: str) -> None:
    def size(among: Arrays, name: str) -> str:
        return shape_text(among[name].shape) if name in among else "absent"

    if misfits := [
        f"  {name} is {size(found, name)} in the file and {size(wanted, name)} in the model"
        for name in sorted(wanted.keys() | found.keys())
        if size(found, name) != size(wanted, name)
    ]:
        raise UserError("\n".join([f"{verdict}:", *misfits, fix]))


def sha256(weights: Weights) -> str:
    digest = hashlib.sha256()
    for name, values in sorted(weights.arrays.items()):
        digest.update(f"{name} {values.shape} {values.dtype}".encode())
        digest.update(values.tobytes())
    return digest.hexdigest()


def save(file: Path, network: Network, weights: Weights) -> None:
    header = Header(
        model=network.model, preprocessing=network.preprocessing, class_names=network.class_names
    )
    arrays = {name: np.asarray(x, order="C") for name, x in weights.arrays.items()}
    metadata = {HEADER_KEY: json.dumps(redacted(header.model_dump(mode="json")))}
    file.write_bytes(safetensors.numpy.save(arrays, metadata))


def load(file: Path) -> StoredWeights:
    try:
        with safetensors.safe_open(file, "numpy") as stored:
            fields = json.loads(stored.metadata()[HEADER_KEY])
        arrays = safetensors.numpy.load_file(file)
    except safetensors.SafetensorError as error:
        raise UserError(f"The run's {FILE_NAME} is damaged: {error}.") from error
    if fields["format"] > FORMAT:
        raise UserError(f"The run's {FILE_NAME} has format {fields['format']}. Upgrade Ropeway.")
    return StoredWeights(Header(**restored(fields)), arrays)


def is_finite(weights: Weights) -> bool:
    return all(np.isfinite(x).all() for x in weights.arrays.values())
