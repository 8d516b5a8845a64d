"""What a schema takes of new examples, and what it passes on to a run that starts from it."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from ropeway import Examples, Source
from ropeway.errors import UserError
from ropeway.pipelines.data.loading import load_dataset
from ropeway.pipelines.data.readers.sources.checks import check_source
from ropeway.pipelines.serving.inputs import encode
from tests.support.driving import job
from tests.support.tables import read

X, Y = np.random.RandomState(0).normal(size=(60, 4)), np.arange(60) % 2
SOURCES = {
    "x": lambda: Source(Examples({"x": X}, Y)),
    "x and z": lambda: Source(Examples({"x": X, "z": X + 5000}, Y)),
    "narrower x": lambda: Source(Examples({"x": X[:, :2] + 5000}, Y)),
    "lone": lambda: Source(Examples(X, Y), max_value=np.abs(X).max()),
    "gaps": lambda: Source(Examples(np.where(X > 1, np.nan, X), Y)),
    "codes": lambda: Source(Examples({"grid": np.arange(960).reshape(60, 4, 4, 1) % 10}, Y)),
}


def source(name):
    return SOURCES[name]()


def schema_of(name, overrides="", like=None):
    config = job(f"dataset._target_={__name__}.source '+dataset.name={name}' {overrides}").config
    return load_dataset(config.dataset, trained_with=like).source.schema


@pytest.mark.parametrize(("name", "key"), [("x and z", "z"), ("narrower x", "x")])
def test_only_the_same_input_inherits_its_moments(name, key):
    means = schema_of(name, like=schema_of("x")).preprocessing[key].mean
    assert means == pytest.approx([5000] * len(means), abs=1)


def test_weights_for_standardised_inputs_are_not_given_raw_ones():
    with pytest.raises(UserError, match="read standardised inputs"):
        schema_of("lone", "dataset.normalize=false", like=schema_of("lone"))


def test_a_later_run_keeps_the_order_in_which_it_read_its_dates():
    days = [f"{n % 12 + 1}/{n % 7 + 1}/2020" for n in range(60)]
    table = pd.DataFrame({"day": days, "x": X[:, 0], "label": Y})
    first = read(table, "dataset.day_first=true").source.schema
    config = job("dataset=table dataset.path=t.csv dataset.day_first=false").config.dataset
    later = load_dataset(config, trained_with=first).source
    found = encode(table, later.schema)["inputs"]
    np.testing.assert_array_equal(found, later.train.inputs[np.arange(60)])
    assert (found != encode(table, first)["inputs"]).any()


def test_a_nan_is_refused_unless_the_model_trained_on_some():
    row = [[1, np.nan, 2, 3]]
    assert np.isnan(encode(row, schema_of("gaps", "dataset.normalize=false"))["inputs"]).any()
    with pytest.raises(ValueError, match="Row 1 is NaN"):
        encode(row, schema_of("lone", "dataset.normalize=false"))


def test_a_grid_of_codes_is_not_taken_for_pixels_on_another_scale():
    inputs = source("codes").train.inputs
    np.testing.assert_array_equal(encode(inputs, schema_of("codes"))["grid"], inputs["grid"])


def test_an_array_stands_for_a_table_only_with_exactly_its_inputs():
    schema = read(pd.DataFrame(X[:, :3], columns=[*"abc"]).assign(label=Y)).source.schema
    for dtype in ">f4", "f2":
        assert encode(np.ones((2, 3), dtype), schema)["inputs"].tolist() == [[1] * 3] * 2
    for shape, message in ((2, 4), "has 4 values, and the model reads 3"), (3, "is one example"):
        with pytest.raises(ValueError, match=message):
            encode(np.ones(shape), schema)


def test_the_names_of_the_labels_count_in_the_hash_beside_those_of_classes():
    named = Source(Examples(X, Y), ("a", "b"), label_names=("kind",))
    assert check_source(named).sha256 != check_source(replace(named, label_names=())).sha256


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("dataset.category_columns=1.5", "1.5 is not a column"),
        ("+dataset.row_columns=a", "dataset.row_columns is not a setting"),
        ("+dataset.dat_columns=a", "Did you mean dataset.date_columns"),
    ],
)
def test_a_wrong_setting_for_a_kind_of_column_is_named(setting, message):
    with pytest.raises(UserError, match=message):
        read(pd.DataFrame({"a": X[:, 0], "label": Y}), setting)
