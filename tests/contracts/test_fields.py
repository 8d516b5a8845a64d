"""What holds for every kind of field: it is fitted, stored, and encodes alike on every route.

A new kind fails here until one of the cases has it.
"""

import base64
import importlib
import inspect
import json
import pickle
import pkgutil
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from PIL import Image

import ropeway
from ropeway.pipelines.data import fields
from ropeway.pipelines.data.fields.field import Field, from_json, kind_named, to_json
from ropeway.pipelines.data.fields.values import fields_of
from ropeway.pipelines.data.splits import Split
from ropeway.pipelines.serving.inputs import encode
from ropeway.pipelines.stages.loading import open_trained
from ropeway.pipelines.system.cache import Cache
from ropeway.pipelines.tracking.delivery import deliver
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.training.evaluation import predict
from tests.stored import answers
from tests.support import photos, tickets
from tests.support.driving import assembly_of, job, train
from tests.support.tables import customers

ROWS = 6
SHORT = "train.steps=3 train.batch_size=8"


class Case(NamedTuple):
    """A dataset, and its first examples as a file, as Python holds them, and as they are sent."""

    overrides: str
    file: str
    held: Any
    sent: Any


def as_sent(paths):
    return np.array([base64.b64encode(Path(x).read_bytes()).decode() for x in paths], object)


def columns():
    table = customers(300)
    table.to_csv("t.csv", index=False)
    table[:ROWS].to_csv("new.csv", index=False)
    sent = pd.read_csv("new.csv", dtype=str, keep_default_na=False)
    overrides = "dataset=table dataset.path=t.csv dataset.label_column=churned model=mlp"
    return Case(overrides, "new.csv", table[:ROWS], sent)


def mixed_rows():
    table = photos.write_photos(size=(10, 14)).assign(
        xray=photos.write_photos("xrays", size=(5, 5), mode="L", seed=1)["scan"],
        age=np.arange(60) * 7 % 31,
        label=np.linspace(0, 1, 60),
        weight=np.linspace(5, 3, 60) ** 2,
    )
    table.to_csv("t.csv", index=False)
    (new := table[:ROWS]).to_csv("new.csv", index=False)
    overrides = (
        "dataset=table dataset.path=t.csv dataset.label_column=[label,weight] "
        f"dataset.image_columns=[scan,xray] 'dataset.image_size={{scan:6}}' {photos.MIXED}"
    )
    return Case(
        overrides, "new.csv", new, new.assign(**{x: as_sent(new[x]) for x in ("scan", "xray")})
    )


def arrays():
    x = np.random.RandomState(0).normal(50, 10, (60, 7, 3)) * [1, 100, 0.01]
    np.savez("a.npz", x=x, y=np.arange(60) % 3)
    np.save("new.npy", x[:ROWS])
    return Case("dataset=npz dataset.path=a.npz model=mlp", "new.npy", x[:ROWS], x[:ROWS])


def masks():
    paths = photos.write_photos("data/images", 30, (8, 12))["scan"]
    Path("data/masks").mkdir()
    Path("new").mkdir()
    for path in paths:
        mask = Image.open(path).convert("L").point(lambda x: 255 * (x > 125))
        mask.save(path.replace("images", "masks"))
    for path in paths[:ROWS]:
        Path("new", Path(path).name).write_bytes(Path(path).read_bytes())
    overrides = "dataset=image_masks dataset.path=data model=unet model.width=2 model.levels=2"
    return Case(overrides, "new", [*paths[:ROWS]], as_sent(paths[:ROWS]))


def text():
    content = "".join(np.random.RandomState(0).choice([*"abcdé"], 9 * 40))
    Path("t.txt").write_text(content)
    windows = [content[start : start + 8] for start in range(0, 9 * ROWS, 9)]
    np.save("new.npy", [["abcdé".index(x) for x in window] for window in windows])
    model = "model=gpt model.width=8 model.layers=1 model.heads=2 task.sample_tokens=0"
    overrides = f"dataset=text dataset.path=t.txt dataset.context=8 task=language_model {model}"
    return Case(overrides, "new.npy", windows, windows)


def sentences():
    tickets.write_encoder(layers=1)
    table = tickets.tickets(60)
    table.loc[:2, "body"] = "", 'Grüße 😀 山,\n"late"', "N/A"
    table.to_csv("tickets.csv", index=False)
    table[:ROWS].to_csv("new.csv", index=False)
    return Case(tickets.TUNING, "new.csv", pd.read_csv("new.csv"), table["body"][:ROWS].tolist())


CASES = {
    columns: {"row", "number", "boolean", "category", "date", "classes"},
    mixed_rows: {"row", "number", "image", "amounts"},
    arrays: {"array", "classes"},
    masks: {"image", "mask"},
    text: {"window", "tokens"},
    sentences: {"text", "classes"},
}


def first_examples(data):
    return Split(data.source.train, np.arange(ROWS), data.train.as_floats).take(np.arange(ROWS))


def test_every_kind_has_a_module_of_its_name_and_a_case():
    names = [module.name for module in pkgutil.iter_modules(fields.__path__)]
    modules = [importlib.import_module(f"{fields.__name__}.{name}") for name in names]
    kinds = {
        x
        for module in modules
        for x in vars(module).values()
        if inspect.isclass(x) and issubclass(x, Field) and not x.__subclasses__()
    }
    assert kinds == set(map(kind_named, set().union(*CASES.values())))


@pytest.mark.parametrize("make", CASES)
def test_a_stored_schema_encodes_new_examples_as_training_did(make):
    case = make()
    data = assembly_of(case.overrides).data
    schema = data.source.schema
    assert {x.kind for x in (*schema.inputs, *schema.columns, schema.label)} == CASES[make]
    stored = from_json(json.loads(json.dumps(to_json(schema))))
    assert stored == schema and "\n" not in stored.describe() + stored.label.describe()
    expected, found = fields_of(first_examples(data)["inputs"]), encode(case.sent, stored)
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name], values)
        assert len(np.unique(values, axis=0)) > 1
    alone = encode(case.sent[2:3], stored)
    assert all((alone[name] == x[2:3]).all() for name, x in found.items())


PREPARE = """
import json, pickle, sys
sys.modules["ropeway"] = sys.modules["jax"] = None
import numpy as np
from model_inputs import prepare
np.savez(sys.argv[1], **prepare(*pickle.load(sys.stdin.buffer)))
"""


def through_onnx(sent):
    """Runs the exported file on what its helper prepares, in a process without Ropeway or JAX."""
    folder = train("pipeline=export from_run=latest").journal.artifacts
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    facts = json.loads(session.get_modelmeta().custom_metadata_map["ropeway"])
    command = [sys.executable, "-c", PREPARE, Path("prepared.npz").resolve()]
    subprocess.run(command, input=pickle.dumps((sent, facts)), cwd=folder, check=True)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, dict(np.load("prepared.npz"))), strict=True))


def assert_close(found, expected):
    np.testing.assert_allclose(np.asarray(found, float), expected, 1e-4, 1e-5)


@pytest.mark.parametrize("make", CASES)
def test_every_route_predicts_what_the_training_data_gives(make, mlflow):
    case = make()
    deliver(mlflow, train(f"{case.overrides} {SHORT}").journal)
    trained = open_trained(Store(job().config.tracking), Cache(), "latest")
    (network, weights), task = trained.built("fp32"), trained.blueprint.make_task()
    inputs = first_examples(assembly_of(case.overrides).data)["inputs"]
    expected = jax.device_get(predict(network, task, weights, inputs))
    for name, values in through_onnx(case.sent).items():
        assert_close(values, expected[name])

    loaded = ropeway.load("latest")
    served = answers.served(f"runs:/{loaded.run_id}/model", mlflow.tracking_uri)
    if served.input_example is not None:
        assert len(served.predict(served.input_example)) == len(served.input_example)
    files = train(f"pipeline=predict from_run=latest input={case.file}").journal.artifacts
    assert_close(loaded.model(loaded.preprocess(case.held)), network.apply(weights, inputs))
    if make is text:
        likeliest = ["abcdé"[x] for x in expected["logits"][:, -1].argmax(axis=1)]
        assert loaded.predict(case.held, tokens=1, temperature=0) == likeliest
        assert served.predict(case.sent, {"tokens": 1, "temperature": 0}) == likeliest
        assert_close(loaded.predict(case.file)["logits"], expected["logits"])
    elif make is masks:
        assert_close(served.predict(case.sent)["logits"], expected["logits"])
        assert_close(loaded.predict(case.held), expected["mask"])
        assert_close([*answers.masks(files / "predictions").values()], 255 * expected["mask"])
    else:
        ((key, names),) = task.served_columns().items()
        assert_close(served.predict(case.sent)[[*names]], expected[key])
        names = [f"{x} probability" for x in names] if key == "probabilities" else [*names]
        tables = loaded.predict(case.held), loaded.predict(case.file)
        for table in *tables, pd.read_csv(files / "predictions.csv"):
            assert_close(table[names], expected[key])
