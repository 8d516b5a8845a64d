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
    schema = data.source.schema
    keeps_moments = like and not (remeasures and isinstance(like.preprocessing, dict))
    wishes = _wishes(schema, config)
    for field in schema.inputs:
        earlier = _counterpart(field, like, is_lone=schema.is_lone)
        wish = replace(wishes[field.name], like=earlier)
        if keeps_moments and earlier and (old := _preprocessing(earlier)):
            wish = _inheriting(wish, _preprocessing(field), old, is_lone=schema.is_lone)
        wishes[field.name] = wish
    return _fitted(data, wishes)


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
    earlier = {x.name: _counterpart(x, trained, is_lone=len(fields) == 1) for x in fields}
    # The model brings its own preprocessing, so none is measured.
    schema = _fitted(data, {k: Wish("tokens", like=x, is_final=True) for k, x in earlier.items()})
    trained.require_alike(schema)
    return encoded(data, schema)


def reading_like(trained: Schema, config: DatasetConfig, *, is_final: bool) -> DatasetConfig:
    """Returns the dataset's settings, changed to read examples as some weights expect them.

    Unless the weights are final, the user's settings come first, and files are read at the size
    that the model takes.
    """
    if is_final:
        return config.model_copy(update=_as_in_training(trained, config))
    changes = _as_the_model_takes(trained, config)
    unset = {key: x for key, x in changes.items() if getattr(config, key) is None}
    return config.model_copy(update=unset)


def _as_in_training(trained: Schema, config: DatasetConfig) -> dict[str, object]:
    """Returns the settings with which a reader gives the values that a model's own data had."""
    lone = _lone_array(trained)
    changes: dict[str, object] = {"input_kind": lone.kind} if lone and not trained.text else {}
    images = [field for field in trained.inputs if isinstance(field, Image)]
    if images and "fit" in config.options:  # which only the readers of image files have
        first, sizes = images[0], {x.name: x.preprocessing.stored_shape[:2] for x in images}
        changes["fit"] = "auto" if first.published else first.resizing
        changes["image_size"] = sizes[first.name] if lone else sizes
        if lone:
            changes["channels"] = first.format.channels
        if "bit_depth" in config.options:
            changes["bit_depth"] = first.bit_depth
    window = trained.language
    if window and not window.limit and config.options.get("context", 0) is None:
        changes["context"] = window.length
    return changes


def _as_the_model_takes(trained: Schema, config: DatasetConfig) -> dict[str, object]:
    """Returns the settings with which a reader gives values of the kind and size of a model's."""
    lone, changes = _lone_array(trained), dict[str, object]()
    if lone and lone.kind != "image" and not trained.text:
        changes["input_kind"] = lone.kind
    sizes = {x.name: size for x in trained.inputs if (size := _image_size(_preprocessing(x)))}
    if sizes and (lone or "fit" in config.options):
        changes["image_size"] = next(iter(sizes.values())) if lone else sizes
    return changes


def _wishes(schema: Schema, config: DatasetConfig) -> dict[str, Wish]:
    """Returns what the user's settings ask of each input."""
    if config.input_kind and not schema.is_lone:
        raise UserError("dataset.input_kind does not apply to a dict of inputs. Unset it.")
    if config.text_length and not schema.text:
        raise UserError("dataset.text_length is for a text that is an input. Unset it.")
    names = [field.name for field in schema.inputs]
    usual = [x.name for x in schema.inputs if schema.is_lone or _is_image(_preprocessing(x))]
    sizes, means, stds = (
        _by_input(key, getattr(config, key), names, usual) for key in ("image_size", "mean", "std")
    )
    of_all = Wish(
        kind=config.input_kind if normalizes(config) else "tokens",
        is_robust=config.scaling == "robust",
        text_length=config.text_length,
    )
    return {
        x: replace(of_all, image_size=sizes.get(x), mean=means.get(x), std=stds.get(x))
        for x in names
    }


def _inheriting(
    wish: Wish, own: Preprocessing | None, old: Preprocessing, *, is_lone: bool
) -> Wish:
    """Fills in what the user has left open from the preprocessing that some weights had."""
    if old.kind == "tokens":
        return wish
    if wish.kind == "tokens":
        raise UserError(
            "The pretrained weights read standardised inputs, and dataset.normalize or "
            "dataset.input_kind passes them on unchanged. Unset it."
        )
    size = _image_size(old)
    are_alike = not own or own.stored_shape == old.stored_shape or (size and _is_image(own))
    if not (is_lone or are_alike):
        return wish
    return replace(
        wish,
        image_size=wish.image_size or size,
        mean=old.mean if wish.mean is None else wish.mean,
        std=old.std if wish.std is None else wish.std,
        channels=old.input_shape[2] if size and len(old.input_shape) == 3 else None,
    )


def _fitted(data: Dataset, wishes: Mapping[str, Wish]) -> Schema:
    return data.source.schema.fit(data.source.train.inputs, data.train.sample.rows, wishes)


def _by_input(key: str, value: object, names: list[str], usual: list[str]) -> dict[str, Any]:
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


def _preprocessing(field: Input) -> Preprocessing | None:
    return field.arrays.get(field.name)


def _lone_array(schema: Schema) -> Preprocessing | None:
    return None if isinstance(schema.preprocessing, dict) else schema.preprocessing


def _is_image(like: Preprocessing | None) -> bool:
    return like is not None and like.kind == "image"


def _image_size(like: Preprocessing | None) -> tuple[int, int] | None:
    """Returns the height and the width at which a model takes an array, if that is an image."""
    if like and like.kind == "image" and len(like.input_shape) in (2, 3):
        return like.input_shape[0], like.input_shape[1]
    return None


def _counterpart(field: Input, trained: Schema | None, *, is_lone: bool) -> Input | None:
    """Returns the field of trained weights that stands for this one.

    That is its text, or the one of its name. Weights with one input also give it to a lone input,
    or to images.
    """
    if trained is None:
        return None
    if isinstance(field, Text):
        return trained.text
    if named := next((x for x in trained.inputs if x.name == field.name), None):
        return named
    if not trained.is_lone:
        return None
    (only,) = trained.inputs
    are_images = _is_image(_preprocessing(only)) and _is_image(_preprocessing(field))
    return only if is_lone or are_images else None
