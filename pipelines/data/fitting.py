"""Fitting a dataset's schema to its training split, and encoding every split with it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ropeway.conf.build import parameters
from ropeway.conf.schema import DatasetConfig
from ropeway.errors import UserError, suggest
from ropeway.pipelines.data.fields.field import Input
from ropeway.pipelines.data.fields.image import Image
from ropeway.pipelines.data.fields.preprocessing import Preprocessing, Wish
from ropeway.pipelines.data.fields.schema import Schema
from ropeway.pipelines.data.fields.text import Text
from ropeway.pipelines.data.source import Examples
from ropeway.pipelines.data.splits import Dataset, Split

_FOR_EACH_INPUT = ("image_size", "mean", "std")  # the settings that may be a dict, by input


def normalizes(config: DatasetConfig) -> bool:
    """Returns whether Ropeway standardises the inputs.

    If the reader takes a `normalize` parameter, the setting is the reader's, and this is true.
    """
    return config.normalize is not False or "normalize" in parameters(config, "dataset")


def fit_schema(
    data: Dataset, config: DatasetConfig, like: Schema | None = None, *, remeasures: bool = False
) -> Schema:
    """Returns the schema that a new model of this data gets.

    `like` is the schema of any weights that it starts from, whose encodings and moments it keeps.
    If it `remeasures`, it keeps no moments of a dict.
    """
    schema, names = data.source.schema, [field.name for field in data.source.schema.inputs]
    is_lone = len(names) == 1 and not schema.is_dict
    images = [field.name for field in schema.inputs if _is_image(_of(field))]
    if config.input_kind and not is_lone:
        raise UserError("dataset.input_kind does not apply to a dict of inputs. Unset it.")
    if config.text_length and not schema.text:
        raise UserError("dataset.text_length is for a text that is an input. Unset it.")
    given = {
        key: _by_input(key, getattr(config, key), names, names if is_lone else images)
        for key in _FOR_EACH_INPUT
    }
    keeps = like and not (remeasures and isinstance(like.preprocessing, dict))

    def wish(field: Input) -> Wish:
        asked: dict[str, Any] = {key: x.get(field.name) for key, x in given.items()}
        asked |= {"text_length": config.text_length, "is_robust": config.scaling == "robust"}
        kind = config.input_kind if normalizes(config) else "tokens"
        earlier, own = _like(field, like, is_lone=is_lone), _of(field)
        if not (keeps and earlier and (old := _of(earlier)) and old.kind != "tokens"):
            return Wish(kind, like=earlier, **asked)
        if kind == "tokens":
            raise UserError(
                "The pretrained weights read standardised inputs, and dataset.normalize or "
                "dataset.input_kind passes them on unchanged. Unset it."
            )
        is_image = _is_image(old) and len(old.input_shape) in (2, 3)
        are_alike = not own or own.stored_shape == old.stored_shape or (is_image and _is_image(own))
        if not (is_lone or are_alike):
            return Wish(kind, like=earlier, **asked)
        inherited: dict[str, Any] = {"mean": old.mean, "std": old.std}
        inherited |= {"image_size": old.input_shape[:2]} if is_image else {}
        asked |= {key: x for key, x in inherited.items() if asked[key] is None}
        channels = old.input_shape[2] if is_image and old.input_shape[2:] else None
        return Wish(kind, channels=channels, like=earlier, **asked)

    return _fitted(data, {field.name: wish(field) for field in schema.inputs})


def encoded(data: Dataset, schema: Schema) -> Dataset:
    """Returns the data with each example as the arrays that this schema makes of it."""
    raw = data.source

    def encode(examples: Examples) -> Examples:
        inputs = schema.encode(examples.inputs, raw.schema)
        lengths = schema.lengths(inputs) if schema.text else examples.lengths
        return replace(examples, inputs=inputs, raw=examples, lengths=lengths)

    parts = {examples: encode(examples) for examples in raw.parts.values()}
    source = raw.with_parts({name: parts[examples] for name, examples in raw.parts.items()})
    splits = {
        name: Split(parts[x.examples], x.rows, x.as_floats and not schema.text)
        for name, x in data.splits.items()
    }
    return replace(data, source=replace(source, schema=schema, raw=raw)).with_splits(splits)


def encoded_for(data: Dataset, trained: Schema) -> Dataset:
    """Returns the data encoded for a trained model, and refuses it if that would misread it."""
    fields = data.source.schema.inputs
    earlier = {x.name: _like(x, trained, is_lone=len(fields) == 1) for x in fields}
    # The model brings its own preprocessing, so none is measured.
    schema = _fitted(data, {k: Wish("tokens", like=x, is_final=True) for k, x in earlier.items()})
    trained.require_alike(schema)
    return encoded(data, schema)


def reading_like(trained: Schema, config: DatasetConfig, *, is_final: bool) -> DatasetConfig:
    """Returns the dataset's settings, changed to read examples as some weights expect them.

    Unless the weights are final, the user's settings come first, and files are read at the size
    that the model takes.
    """
    lone = None if isinstance(trained.preprocessing, dict) else trained.preprocessing
    changes: dict[str, Any] = {"input_kind": lone.kind} if lone and not trained.text else {}
    if is_final:
        files = [x for x in trained.inputs if isinstance(x, Image) and "fit" in config.options]
        sizes = {x.name: x.preprocessing.stored_shape[:2] for x in files}
        changes |= {"fit": "auto" if files[0].published else files[0].resizing} if files else {}
        changes |= {"channels": files[0].format.channels} if files and lone else {}
        if (text := trained.language) and config.options.get("context", 0) is None:
            changes |= {} if text.limit else {"context": text.length}
    else:
        found = {field.name: like for field in trained.inputs if _is_image(like := _of(field))}
        sizes = {
            k: x.input_shape[:2] for k, x in found.items() if x and len(x.input_shape) in (2, 3)
        }
        sizes = sizes if lone or "fit" in config.options else {}
        changes = {} if _is_image(lone) else changes
    changes |= {"image_size": next(iter(sizes.values())) if lone else sizes} if sizes else {}
    kept = {key for key in changes if not is_final and getattr(config, key) is not None}
    return config.model_copy(update={key: x for key, x in changes.items() if key not in kept})


def _fitted(data: Dataset, wishes: Mapping[str, Wish]) -> Schema:
    return data.source.schema.fit(data.source.train.inputs, data.train.sample.rows, wishes)


def _by_input(key: str, value: Any, names: list[str], usual: list[str]) -> dict[str, Any]:
    """Returns a setting's value for each input. One that names none is for the `usual` ones."""
    if isinstance(value, dict):
        for name in value.keys() - names:
            raise UserError(
                f"dataset.{key} names {name}, which is no input. {suggest(name, names)}"
            )
        return value
    if value is not None and not usual:
        raise UserError(
            f"dataset.{key} is for images, and none of {', '.join(names)} is one. Name the input, "
            f"as in 'dataset.{key}={{{names[0]}:...}}'."
        )
    return dict.fromkeys(usual, value)


def _of(field: Input) -> Preprocessing | None:
    return field.arrays.get(field.name)


def _is_image(like: Preprocessing | None) -> bool:
    return like is not None and like.kind == "image"


def _like(field: Input, trained: Schema | None, *, is_lone: bool) -> Input | None:
    """Returns the field of trained weights that stands for this one.

    That is its text, or the one of its name. Weights with one input also give it to a lone input,
    or to images.
    """
    if isinstance(field, Text):
        return trained.text if trained else None
    fields = trained.inputs if trained else ()
    if named := next((x for x in fields if x.name == field.name), None):
        return named
    if len(fields) != 1 or (trained and trained.is_dict):
        return None
    return fields[0] if is_lone or (_is_image(_of(fields[0])) and _is_image(_of(field))) else None
