"""Reads pretrained weights, in PyTorch's layout or Ropeway's, and fits them to a network."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors
from pydantic import BaseModel

from ropeway.conf.schema import DatasetConfig
from ropeway.errors import UserError
from ropeway.pipelines import hub
from ropeway.pipelines.data.loading import TrainedWith
from ropeway.pipelines.data.text import tokenizer_files
from ropeway.pipelines.trained import weights_file
from ropeway.pipelines.trained.torch_layout import from_torch
from ropeway.pipelines.trained.weights_file import StoredWeights
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.state import Arrays
from ropeway.ranges import Count, InputKind, Positive

HUB_FILE, CONFIG_FILE = "model.safetensors", "config.json"
_INDEX_FILE = f"{HUB_FILE}.index.json"  # lists the files of a large model
_KEY = "model.pretrained"

Accept = Callable[[dict[str, Any]], object]  # may refuse a config.json, before any weights are read


class _TimmInputs(BaseModel):
    """What timm's config.json says about the inputs. The defaults are those for ImageNet."""

    input_size: tuple[Count, Count, Count] = (3, 224, 224)
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[Positive, ...] = (0.229, 0.224, 0.225)


@dataclass(frozen=True, eq=False)
class Pretrained:
    """Weights from an earlier training, with the preprocessing that they expect."""

    origin: str
    sha256: str
    arrays: Arrays
    config: dict[str, Any]  # their config.json, or the model's settings in a file of Ropeway's
    input_shape: tuple[int, ...] = ()
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    output_names: tuple[str, ...] | None = None  # None marks a file in PyTorch's layout
    note: str = ""
    kind: InputKind | None = "image"
    trained_with: TrainedWith = field(default_factory=TrainedWith)

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.arrays.values())

    @property
    def tags(self) -> dict[str, str]:
        """The tags of a run that starts from these weights."""
        return {"pretrained.origin": self.origin, "pretrained.sha256": self.sha256}

    @property
    def channels(self) -> int | None:
        """The number of channels that the weights expect, or None if they do not read images."""
        return self.input_shape[2] if len(self.input_shape) == 3 and self.kind == "image" else None

    def dataset_settings(self, dataset: DatasetConfig) -> DatasetConfig:
        """Returns the dataset's settings, with these weights' preprocessing for any left unset."""
        is_image = self.kind == "image" and len(self.input_shape) in (2, 3)
        size = self.input_shape[:2] if is_image else None
        expected = {"image_size": size, "mean": self.mean, "std": self.std}
        if self.kind != "image":
            expected["input_kind"] = self.kind  # type: ignore[assignment]
        lacks_tokenizer = not self.trained_with.tokenizer
        if lacks_tokenizer and dataset.options.get("tokenizer", "") in (None, "characters"):
            raise UserError(
                f"{_KEY}={self.origin} has no {tokenizer_files.DEFINITION}. "
                "Set dataset.tokenizer to the one that it was trained with."
            )
        return dataset.model_copy(
            update={key: x for key, x in expected.items() if getattr(dataset, key) is None}
        )

    def fitted_to(
        self, network: Network, model: str, head: set[str], output_names: tuple[str, ...]
    ) -> Arrays:
        """Returns the arrays under the network's names, and refuses any that do not fit.

        The arrays named in `head` are left out if they were trained for other outputs.
        """
        wanted = network.shapes.arrays
        found = from_torch(self.arrays, network) if self.output_names is None else self.arrays
        has_same_outputs = self.output_names in (None, output_names) and all(
            name in found and found[name].shape == wanted[name].shape for name in head
        )
        if not has_same_outputs:
            found, wanted = ({k: x for k, x in d.items() if k not in head} for d in (found, wanted))
        weights_file.require_fit(
            found,
            wanted,
            f"The weights of {_KEY}={self.origin} do not fit {model}",
            "Choose the model that they were trained with.",
        )
        return {name: found[name].astype(like.dtype, copy=False) for name, like in wanted.items()}


def _accept_any(_config: dict[str, Any]) -> None:
    """Accepts every config.json."""


def from_hub(name: str, accept: Accept = _accept_any) -> Pretrained:
    """Returns the weights of a model on the Hugging Face hub, which are downloaded only once."""
    folder = hub.download(_KEY, name, [_INDEX_FILE, CONFIG_FILE, *tokenizer_files.FILES])
    accept(hub.read_json(folder / CONFIG_FILE))
    hub.download(_KEY, name, [file.name for file in _files_in(folder)], revision=folder.name)
    return from_file(folder, name)


def from_file(
    path: Path,
    origin: str,
    accept: Accept = _accept_any,
    base_file: weights_file.BaseFile | None = None,
) -> Pretrained:
    """Returns the weights in a safetensors file, or in a folder with one or more such files."""
    folder, files = (path, _files_in(path)) if path.is_dir() else (path.parent, [path])
    with _readable(files[0], origin), safetensors.safe_open(files[0], "numpy") as stored:
        is_ours = weights_file.HEADER_KEY in (stored.metadata() or {})
    if is_ours:
        return _from_stored(weights_file.load(files[0], base_file), origin, _sha256(files[0]))
    accept(config := hub.read_json(folder / CONFIG_FILE))
    arrays: Arrays = {}
    hashes = []
    for file in files:
        with _readable(file, origin):
            arrays |= weights_file.read_widened(file)
            hashes.append(_sha256(file))
    sha256 = hashes[0] if len(files) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()
    pretrained = Pretrained(origin, sha256, arrays, config)
    if config.get("model_type") == "llama":
        file = folder / tokenizer_files.DEFINITION
        tokenizer = tokenizer_files.read(file) if file.exists() else None
        return replace(pretrained, kind="tokens", trained_with=TrainedWith(tokenizer=tokenizer))
    timm = _timm_inputs(config, folder / CONFIG_FILE)
    note = "" if timm else "with no config.json of timm's, inputs are as for ImageNet"
    timm = timm or _TimmInputs()
    shape = (*timm.input_size[1:], timm.input_size[0])
    return replace(pretrained, input_shape=shape, mean=timm.mean, std=timm.std, note=note)


def _from_stored(stored: StoredWeights, origin: str, sha256: str) -> Pretrained:
    """Returns the weights of a Ropeway run, with any adapters merged in."""
    merged = stored.merged()
    header, like = merged.header, merged.header.preprocessing
    pretrained = Pretrained(
        origin,
        sha256,
        merged.arrays,
        header.model.model_dump(),
        output_names=header.output_names,
        kind=None if isinstance(like, dict) else like.kind,
        trained_with=merged.trained_with,
    )
    if header.table and header.table.is_identity:  # a table of plain numbers acts as an array
        pretrained = replace(
            pretrained, trained_with=TrainedWith(), note="its columns are matched by position"
        )
    if isinstance(like, dict):
        return pretrained
    if like.kind == "tokens":
        return replace(pretrained, input_shape=like.input_shape)
    return replace(pretrained, input_shape=like.input_shape, mean=like.mean, std=like.std)


def _files_in(folder: Path) -> list[Path]:
    shards = hub.read_json(folder / _INDEX_FILE).get("weight_map")
    names = {*map(str, shards.values())} if shards and isinstance(shards, dict) else {HUB_FILE}
    for name in names:
        if Path(name).name != name or not name.endswith(".safetensors"):
            raise UserError(
                f"{folder / _INDEX_FILE} lists {name}, which is not a safetensors file beside it. "
                "Save the model again."
            )
    return [folder / name for name in sorted(names)]


@contextmanager
def _readable(file: Path, origin: str) -> Iterator[None]:
    try:
        file.open("rb").close()  # Python's errors are clearer than those of safetensors
        yield
    except (OSError, safetensors.SafetensorError) as error:
        cause = getattr(error, "strerror", None) or "it is not a whole safetensors file"
        raise UserError(
            f"{_KEY}={origin} cannot be read: {file.name}: {cause}. Give a .safetensors file; "
            "pickles, such as .pth and .bin, are never opened."
        ) from error


def _sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _timm_inputs(config: dict[str, Any], file: Path) -> _TimmInputs | None:
    try:
        return (
            _TimmInputs.model_validate(fields) if (fields := config.get("pretrained_cfg")) else None
        )
    except ValueError as error:
        raise UserError(
            f"{file} has no readable pretrained_cfg with input_size, mean and std. "
            "Correct it, or move it away."
        ) from error
