"""Converts tables, image files, texts or arrays to the inputs of a served or exported model."""

import warnings
from collections.abc import Mapping

import numpy as np

from ..data.fields.field import from_json
from ..data.fields.schema import Schema
from ..data.fields.values import fields_of, whole


def prepare(examples: object, facts: Mapping[str, object]) -> dict[str, np.ndarray]:
    """Returns a model's inputs by name. `facts` is the entry `ropeway` of its ONNX metadata.

    For a model trained on a table, `examples` is a DataFrame or a list of records. For other models
    it holds arrays or texts. An image file is a `Path`, bytes or base64. A model with a dict of
    inputs takes a dict with the examples of each input.
    """
    return encode(examples, from_json(facts["schema"]))


def encode(examples: object, schema: Schema) -> dict[str, np.ndarray]:
    """Returns the arrays that a schema makes of some examples, in the model's own types."""
    inputs, notes = schema.read(schema.parts(examples))
    for note in notes:
        warnings.warn(note, stacklevel=3)
    like = fields_of(schema.preprocessing)
    return {name: whole(x).astype(like[name].dtype) for name, x in fields_of(inputs).items()}
