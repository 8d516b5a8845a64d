"""Reads pretrained weights, in PyTorch's layout or Ropeway's, and fits them to a network."""

import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from ropeway.conf.paths import kind_of_source
from ropeway.conf.schema import Component, ModelConfig
from ropeway.errors import UserError
from ropeway.models.bert import Bert
from ropeway.models.families import DECODERS, ENCODERS
from ropeway.models.families.family import SENTENCE_KEY
from ropeway.models.protocols import Config
from ropeway.pipelines.data.fields.array import Array
from ropeway.pipelines.data.fields.preprocessing import Preprocessing
from ropeway.pipelines.data.fields.schema import Schema
from ropeway.pipelines.data.fields.text import Text
from ropeway.pipelines.data.fields.tokens import Tokens
from ropeway.pipelines.data.fields.window import Window
from ropeway.pipelines.data.readers.texts import tokenizer_files
from ropeway.pipelines.data.seen import Seen
from ropeway.pipelines.system import array_files, hub
from ropeway.pipelines.tasks.auto import BUILT_IN
from ropeway.pipelines.trained import architecture, peft, publishers, sentence_files, weights_file
from ropeway.pipelines.trained.blueprint import Blueprint
from ropeway.pipelines.trained.model import Trained, require_fit
from ropeway.pipelines.trained.torch_layout import from_torch
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.state import Arrays

HUB_FILE, CONFIG_FILE = "model.safetensors", "config.json"
_INDEX_FILE = f"{HUB_FILE}.index.json"  # lists the files of a large model
PUBLISHED = "published"  # the tag `pretrained.format` of weights that other tools can load by name
_KEY = "model.pretrained"
_IMAGENET_CLASSES = 1000
_LONGEST = 512  # tokens that a text is given by default, in a model of no family
# The option of `model` for each published architecture.
_OPTIONS = {
    "|".join(DECODERS): "gpt",
    "|".join(ENCODERS): "bert",
    "vit_.*": "vit",
    "resnet18": "resnet18",
    "resnet50": "resnet50",
    "mobilenetv2_100": "mobilenet_v2",
}

Accept = Callable[[dict[str, Any]], object]  # may refuse a config.json, before any weights are read


@dataclass(frozen=True, eq=False)
class Pretrained:
    """Weights that a new model starts from, with the schema that they expect.

    Unlike a `Trained`, they name no architecture: the experiment's `model` does.
    """

    origin: str
    sha256: str
    arrays: Arrays
    config: dict[str, Any]  # their config.json, or the model's settings in a file of Ropeway's
    schema: Schema
    note: str = ""
    seen: Seen | None = None
    blueprint: Blueprint | None = None  # if a run of Ropeway trained them
    revision: str = ""  # the commit on the hub
    has_adapter: bool = False  # whether one in PEFT's format has been merged into them
    is_guessed: bool = False  # whether no file describes their inputs, so the schema is a guess

    @property
    def is_ours(self) -> bool:
        """Whether a run of Ropeway trained them. Any others are in PyTorch's layout."""
        return "_target_" in self.config

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.arrays.values())

    @property
    def dtype(self) -> str:
        """The type in which all its matrices are stored, or else float32."""
        found = {x.dtype.name for x in self.arrays.values() if x.ndim == 2}
        return found.pop() if found in ({"bfloat16"}, {"float16"}) else "float32"

    @property
    def tags(self) -> dict[str, str]:
        """The tags of a run that starts from these weights."""
        facts = {"origin": self.origin, "sha256": self.sha256, "revision": self.revision}
        theirs = "adapter" if self.has_adapter else PUBLISHED
        facts["format"] = "ropeway" if self.is_ours else theirs
        return {f"pretrained.{name}": x for name, x in facts.items() if x}

    def fitted_to(
        self, network: Network, model: str, head: set[str], output_names: tuple[str, ...]
    ) -> Arrays:
        """Returns the arrays under the network's names and in their stored types. They must fit.

        The arrays named in `head` are left out if they were trained for other outputs. A published
        text encoder gives only its body.
        """
        wanted = network.shapes.arrays
        found = self.arrays if self.is_ours else from_torch(self.arrays, network)
        if not self.is_ours and isinstance(network.structure, Bert):
            wanted = {name: x for name, x in wanted.items() if name.startswith("body.")}
        has_same_names = not self.is_ours or self.schema.output_names == output_names
        has_same_outputs = has_same_names and all(
            name in found and found[name].shape == wanted[name].shape for name in head & {*wanted}
        )
        if not has_same_outputs:
            found, wanted = ({k: x for k, x in d.items() if k not in head} for d in (found, wanted))
        require_fit(
            found,
            wanted,
            f"The weights of {_KEY}={self.origin} do not fit {model}",
            "Choose the model that they were trained with.",
        )
        return {name: found[name] for name in wanted}

    def as_language_model(self, config: ModelConfig) -> Trained:
        """Returns the language model that these weights are as they stand."""
        if self.schema.language is None:
            raise UserError(
                f"{_KEY}={self.origin} has no tokenizer.json. Put it beside the weights."
            )
        return self.as_trained(config)

    def as_trained(self, config: ModelConfig) -> Trained:
        """Returns the trained model that these weights are as they stand, without any dataset."""
        model, label = architecture.resolve_settings(config, self.config), self.schema.label
        if self.config.get("_target_", model.target) != model.target:
            raise UserError(
                f"{self.origin} is not a {model.target}. Use from_run, or add model=gpt."
            )
        task = Component(_target_=BUILT_IN["language_model" if label else "classification"])
        size = label.choices if label else self.config.get("num_classes") or _IMAGENET_CLASSES
        blueprint = Blueprint(model, task, self.schema, size)
        network, names = blueprint.make_network("fp32"), self.schema.output_names
        arrays = self.fitted_to(network, model.target, set(), names)
        absent = {k: x for k, x in network.shapes.arrays.items() if k not in arrays}
        arrays |= {name: np.zeros(x.shape, x.dtype) for name, x in absent.items()}
        return Trained(blueprint, arrays, self.origin, seen=self.seen, has_head=not absent)


def option_for(config: Config) -> str:
    """Returns the built-in option of `model` that a published model's config.json describes."""
    name = str(config.get("architecture") or config.get("model_type"))
    for pattern, option in _OPTIONS.items():
        if re.fullmatch(pattern, name):
            return option
    known = ", ".join(_OPTIONS.values())
    raise UserError(
        f"Its architecture is {name}, and Ropeway has {known}. Tune it with model=torch, and name "
        "that run."
    )


def download(name: str, accept: Accept) -> Path:
    """Returns the folder of a model on the Hugging Face hub, which is downloaded only once."""
    small = _INDEX_FILE, CONFIG_FILE, peft.CONFIG_FILE, *tokenizer_files.FILES
    folder = hub.download(_KEY, name, [*small, *sentence_files.FILES, publishers.PROCESSOR_FILE])
    if not _is_adapter(folder):
        accept(_config_in(folder))
    hub.download(_KEY, name, [file.name for file in _files_in(folder)], revision=folder.name)
    return folder


def file_of_ours(path: Path, origin: str) -> Path | None:
    """Returns the weights file that a path names or holds, if a run of Ropeway wrote it."""
    if not (path.exists() or path.suffix):
        raise UserError(f"{_KEY}={origin} does not exist. Check the path.")
    file = _files_in(path)[0] if path.is_dir() else path
    with _readable(file, origin), safetensors.safe_open(file, "numpy") as stored:
        return file if weights_file.HEADER_KEY in (stored.metadata() or {}) else None


def from_published(
    path: Path, origin: str, accept: Accept, *, classifies: bool = False
) -> Pretrained:
    """Returns the weights in a safetensors file of PyTorch's, or in a folder of such files.

    If the model `classifies`, a language model reads whole texts too, as an encoder does.
    """
    folder, files = (path, _files_in(path)) if path.is_dir() else (path.parent, [path])
    if _is_adapter(folder):
        return _from_adapter(folder, origin, accept)
    accept(config := _config_in(folder))
    arrays: Arrays = {}
    hashes = []
    for file in files:
        with _readable(file, origin):
            arrays |= array_files.read(file)
            hashes.append(_sha256(file))
    sha256 = hashes[0] if len(files) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()
    if schema := _schema_of_text(folder, origin, config, classifies):
        return Pretrained(origin, sha256, arrays, config, schema)
    images = publishers.images_for(folder, config)
    if publishers.flips_channels(folder):
        config["flips_channels"] = True
    if images:
        return Pretrained(origin, sha256, arrays, config, Schema((images,)))
    guess = Schema((publishers.imagenets_images(),))
    note = "with no config.json of timm's, inputs are as for ImageNet"
    return Pretrained(origin, sha256, arrays, config, guess, note, is_guessed=True)


def from_trained(trained: Trained, file: Path) -> Pretrained:
    """Returns the weights of a Ropeway run, from this file, with any adapters merged in."""
    schema = trained.blueprint.schema.loosened()
    note = "" if schema is trained.blueprint.schema else "renamed columns are matched by position"
    arrays, config = trained.merged().arrays, trained.blueprint.model.model_dump()
    if text := schema.language:
        schema = replace(schema, inputs=(replace(text, limit=config.get("context")),))
    return Pretrained(
        trained.origin, _sha256(file), arrays, config, schema, note, trained.seen, trained.blueprint
    )


def _config_in(folder: Path) -> dict[str, Any]:
    """Returns a config.json, with what any files of sentence-transformers add to it."""
    sentence = sentence_files.read(folder)
    return hub.read_json(folder / CONFIG_FILE) | ({SENTENCE_KEY: sentence} if sentence else {})


def _is_adapter(folder: Path) -> bool:
    return (folder / peft.CONFIG_FILE).exists() and not (folder / CONFIG_FILE).exists()


def _from_adapter(folder: Path, origin: str, accept: Accept) -> Pretrained:
    """Returns the base model that an adapter of PEFT's names, with the adapter merged in."""
    name, file = peft.base_of(folder, origin), folder / peft.WEIGHTS_FILE
    try:
        path = Path(name) if kind_of_source(name) == "file" else download(name, accept)
        if _is_adapter(path):
            raise UserError(f"{name} is an adapter too. Merge it with PEFT first.")
        base = from_published(path, name, accept)
    except UserError as error:
        cause = str(error).replace(f"{_KEY}=", "")
        raise UserError(f"{_KEY}={origin} is an adapter, and its base {cause}") from error
    if not (family := DECODERS.get(str(base.config.get("model_type")))):
        raise UserError(
            f"{_KEY}={origin} is no language model's adapter. Merge it with PEFT first."
        )
    with _readable(file, origin):
        stored = array_files.read(file)
    schema = base.schema
    if (folder / tokenizer_files.DEFINITION).exists():
        schema = _language_schema(folder, schema.language.limit if schema.language else None, path)
    return replace(
        base,
        origin=origin,
        sha256=hashlib.sha256((base.sha256 + _sha256(file)).encode()).hexdigest(),
        arrays=peft.merged(base.arrays, folder, stored, stores_kernels=family.stores_kernels),
        schema=schema,
        note=f"an adapter, merged into {name}",
        has_adapter=True,
    )


def _schema_of_text(folder: Path, origin: str, config: Config, classifies: bool) -> Schema | None:
    """Returns the schema of a published model that reads text, or None for any other."""
    kind = str(config.get("model_type"))
    if kind in DECODERS and not classifies:
        return _language_schema(folder, DECODERS[kind].setting(config, "context"))
    if kind in ENCODERS:
        most = ENCODERS[kind].longest(config)
    elif classifies and "vocab_size" in config:
        positions = config.get("max_position_embeddings") or config.get("n_positions") or _LONGEST
        most = min(positions - 2, _LONGEST)  # some models count their positions from 2
    else:
        return None
    lower_case = config.get(SENTENCE_KEY, {}).get("lower_case", False)
    tokenizer = tokenizer_files.of_encoder(folder, origin, lower_case=lower_case)
    return Schema((Text(tokenizer=tokenizer, length=most, limit=most),))


def _language_schema(folder: Path, context: int | None, model_folder: Path | None = None) -> Schema:
    # The config.json gives the model its own context, so the length of a window is moot.
    if not (file := folder / tokenizer_files.DEFINITION).exists():
        return Schema((Array(preprocessing=Preprocessing((1,), (1,), kind="tokens")),))
    tokenizer = tokenizer_files.read(file, model_folder)
    text = Window(tokenizer=tokenizer, length=1, limit=context)
    return Schema((text,), Tokens(vocabulary=tokenizer.size))


def _files_in(folder: Path) -> list[Path]:
    if _is_adapter(folder):
        return [folder / peft.WEIGHTS_FILE]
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
