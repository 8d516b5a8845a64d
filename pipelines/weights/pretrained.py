"""Weights to start from: a file of PyTorch's or of Ropeway's, and how it fits a network."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy
from pydantic import BaseModel

from ropeway.conf.schema import DatasetConfig
from ropeway.errors import UserError, missing_extra
from ropeway.pipelines.data.loading import TrainedWith
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.state import Arrays
from ropeway.pipelines.weights import weights_file
from ropeway.ranges import Count, InputKind, Positive

_HUB_FILE = "model.safetensors"
_TORCH_LEAVES = {
    "kernel": "weight",
    "scale": "weight",
    "mean": "running_mean",
    "var": "running_var",
}


class _Card(BaseModel):
    """What timm's config.json says of the inputs. The defaults are ImageNet's usual ones."""

    input_size: tuple[Count, Count, Count] = (3, 224, 224)
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[Positive, ...] = (0.229, 0.224, 0.225)


@dataclass(frozen=True, eq=False)
class Pretrained:
    """Weights of another training, with the preprocessing that they expect."""

    origin: str
    sha256: str
    arrays: Arrays
    input_shape: tuple[int, ...]
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None
    output_names: tuple[str, ...] | None  # PyTorch's files have none, and another layout
    note: str = ""
    kind: InputKind | None = "image"
    trained_with: TrainedWith | None = None

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.arrays.values())

    @property
    def channels(self) -> int | None:
        return self.input_shape[2] if len(self.input_shape) == 3 and self.kind == "image" else None

    def reading(self, dataset: DatasetConfig) -> DatasetConfig:
        """With these weights' preprocessing, where the user has set none."""
        is_image = self.kind == "image" and len(self.input_shape) in (2, 3)
        size = self.input_shape[:2] if is_image else None
        brought = {"image_size": size, "mean": self.mean, "std": self.std}
        if self.kind != "image":
            brought["input_kind"] = self.kind  # type: ignore[assignment]
        return dataset.model_copy(
            update={key: x for key, x in brought.items() if getattr(dataset, key) is None}
        )

    def fitted_to(
        self, network: Network, model: str, head: set[str], output_names: tuple[str, ...]
    ) -> Arrays:
        """By the network's names, and without the `head` if that was made for other outputs."""
        wanted = network.shapes.arrays
        is_ours = self.output_names is not None
        found = self.arrays if is_ours else _from_torch(self.arrays, wanted, network)
        has_same_outputs = self.output_names in (None, output_names) and all(
            name in found and found[name].shape == wanted[name].shape for name in head
        )
        if not has_same_outputs:
            found, wanted = ({k: x for k, x in d.items() if k not in head} for d in (found, wanted))
        weights_file.require_fit(
            found,
            wanted,
            f"The weights of model.pretrained={self.origin} do not fit {model}",
            "Choose the model that they were trained with.",
        )
        return {name: found[name].astype(like.dtype) for name, like in wanted.items()}


def from_hub(name: str) -> Pretrained:
    """The weights of a model on the Hugging Face hub, downloaded once."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError as error:
        raise missing_extra(f"model.pretrained={name}", "pretrained") from error
    try:
        file = Path(hf_hub_download(name, _HUB_FILE))
        with suppress(errors.RemoteEntryNotFoundError):  # which `from_file` tells the user
            hf_hub_download(name, "config.json", revision=file.parent.name)
    except Exception as error:  # the hub's client passes on the errors of its transport
        cause = str(error).strip().splitlines()[0].partition(" (Request ID")[0]
        raise UserError(
            f"model.pretrained={name}: the Hugging Face hub gives no {_HUB_FILE} ({cause}). "
            "Check the name, or download that file and config.json elsewhere and give its path."
        ) from error
    return from_file(file, name)


def from_file(file: Path, origin: str) -> Pretrained:
    """The weights in a safetensors file, or in the folder that holds one."""
    file = file / _HUB_FILE if file.is_dir() else file
    try:
        with file.open("rb") as stream:
            sha256 = hashlib.file_digest(stream, "sha256").hexdigest()
        with safetensors.safe_open(file, "numpy") as stored:
            is_ours = weights_file.HEADER_KEY in (stored.metadata() or {})
    except (OSError, safetensors.SafetensorError) as error:
        cause = getattr(error, "strerror", None) or "it is not a whole safetensors file"
        raise UserError(
            f"model.pretrained={origin} cannot be read: {cause}. Give a .safetensors file; "
            "pickles, such as .pth and .bin, are never opened."
        ) from error
    if is_ours:
        ours = weights_file.load(file)
        like, names = ours.header.preprocessing, ours.header.output_names
        trained_with, note = ours.trained_with, ""
        if ours.header.table and ours.header.table.is_identity:  # any numbers fit, as in an array
            trained_with, note = TrainedWith(), "its columns are matched by position"
        given = partial(
            Pretrained, origin, sha256, ours.arrays, note=note, trained_with=trained_with
        )
        if isinstance(like, dict) or like.kind == "tokens":
            return given((), None, None, names, kind=None if isinstance(like, dict) else like.kind)
        return given(like.input_shape, like.mean, like.std, names, kind=like.kind)
    card = _card(file.with_name("config.json"))
    note = "" if card else "with no config.json of timm's, inputs are as for ImageNet"
    card = card or _Card()
    shape = (*card.input_size[1:], card.input_size[0])
    arrays = safetensors.numpy.load_file(file)
    return Pretrained(origin, sha256, arrays, shape, card.mean, card.std, None, note)


def _card(file: Path) -> _Card | None:
    if not file.exists():
        return None
    try:
        fields = dict(json.loads(file.read_bytes())).get("pretrained_cfg")
        return _Card.model_validate(fields) if fields else None
    except json.JSONDecodeError as error:
        raise UserError(
            f"{file} is not valid JSON ({error}). Correct it, or move it away."
        ) from error
    except (ValueError, TypeError) as error:
        raise UserError(
            f"{file} has no readable pretrained_cfg with input_size, mean and std. "
            "Correct it, or move it away."
        ) from error


def _from_torch(arrays: Arrays, wanted: Arrays, network: Network) -> Arrays:
    """Under the network's names and in Flax's layout. What it has no name for keeps its own."""
    left = {name: x for name, x in arrays.items() if not name.endswith("num_batches_tracked")}
    found = {}
    for name in wanted:
        layer, _, leaf = name.rpartition(".")
        theirs = f"{network.torch_names.get(layer, layer)}.{_TORCH_LEAVES.get(leaf, leaf)}"
        if theirs in left:
            x = left.pop(theirs)
            # [outputs, inputs, *window] -> [*window, inputs, outputs]
            found[name] = np.moveaxis(x, (0, 1), (-1, -2)) if leaf == "kernel" and x.ndim > 1 else x
    return left | found
