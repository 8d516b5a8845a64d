"""Makes the teachers that `teachers.NAME` asks for, fitted to the student's data."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from ropeway.conf.schema import AVERAGE, INITIAL
from ropeway.errors import UserError
from ropeway.pipelines.assembly.start import Start
from ropeway.pipelines.data.fields.schema import Schema
from ropeway.pipelines.data.fields.values import fields_of, shapes_text
from ropeway.pipelines.trained.model import Trained
from ropeway.pipelines.training.teachers import Teacher
from ropeway.ranges import Precision


def make_teachers(start: Start, taught_by: Mapping[str, Trained]) -> dict[str, Teacher]:
    """Returns the experiment's teachers by name. `taught_by` has those that are other models."""
    teachers, network, train = {}, start.network, start.experiment.train
    for name, source in start.experiment.teachers.items():
        if source == AVERAGE:
            if train.ema is None:
                raise UserError(f"teachers.{name}=average needs a decay. Add train.ema=0.99.")
            teachers[name] = Teacher(network, is_average=True)
        elif source == INITIAL:  # frozen arrays, such as a base under adapters, are not held twice
            arrays = cache(lambda: start.trainable.select(start.weights().arrays))
            teachers[name] = Teacher(network, start.trainable.select(network.shapes.arrays), arrays)
        else:
            trained = taught_by[name].merged()
            teachers[name] = _of_its_own(name, trained, start.blueprint.schema, train.precision)
    return teachers


def _of_its_own(name: str, trained: Trained, ours: Schema, precision: Precision) -> Teacher:
    theirs = trained.blueprint.schema
    if misfit := _misfit(theirs, ours):
        raise UserError(
            f"teachers.{name}={trained.origin} {misfit}. Choose a teacher that was trained on data "
            "of this kind."
        )
    network, weights = trained.built(precision)
    # It keeps its own size and moments, and gets images on the scale that this data has.
    stored = fields_of(ours.preprocessing)
    adapted = {
        key: replace(x, max_value=stored[key].max_value) if x.kind == "image" else x
        for key, x in fields_of(theirs.preprocessing).items()
    }
    network.preprocessing = adapted if isinstance(ours.preprocessing, dict) else adapted["inputs"]
    return Teacher(network, network.shapes.arrays, lambda: weights.arrays)


def _misfit(theirs: Schema, ours: Schema) -> str:
    """Returns why a teacher would misread the student's batches, or an empty text."""
    wanted, given = fields_of(theirs.preprocessing), fields_of(ours.preprocessing)
    if wanted.keys() != given.keys():
        return f"reads {', '.join(wanted)}, and the data has {', '.join(given)}"
    for key, like in wanted.items():
        is_resized = (
            like.kind == "image" and len(given[key].stored_shape) == len(like.input_shape) == 3
        )
        if not (is_resized or theirs.language or like.stored_shape == given[key].stored_shape):
            shapes = map(shapes_text, (like.stored_shape, given[key].stored_shape))
            return "reads examples of {}, and the data's are {}".format(*shapes)
    if [x.meaning for x in theirs.inputs] != [x.meaning for x in ours.inputs]:
        return "has other tokens or categories, or was fitted to another split of the table"
    if theirs.headings and ours.headings and theirs.headings != ours.headings:
        return "reads other columns"
    if theirs.output_names != ours.output_names and {*theirs.output_names} == {*ours.output_names}:
        return "has the data's classes in another order"
    return ""
