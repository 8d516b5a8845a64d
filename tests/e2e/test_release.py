"""From a folder of images to a served model."""

import base64
import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from ropeway.pipelines.tracking.client import connect
from tests.support.driving import (
    ROOT,
    blocks,
    model_server,
    ropeway,
    run_beside_the_export,
    runs,
    states,
)

pytestmark = pytest.mark.slow
RELEASE = "pipeline=release model=mlp dataset=image_folder dataset.path=bars train.epochs=5 "
RELEASE += "train.batch_size=8 dataset.val_fraction=0.3"
STAGES = ["audit", "train", "evaluate", "parity", "gate", "export", "register"]


def bars(upright, random):
    image = random.integers(0, 60, (12, 12, 3), np.uint8)
    image[:, 4:8] += 190
    return Image.fromarray(image if upright else image.swapaxes(0, 1))


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("release"), np.random.default_rng(0)
    for name in "lying", "upright", "../new":
        (folder / "bars" / name).mkdir(parents=True)
    for number in range(60):
        upright = number % 2
        bars(upright, random).save(
            folder / f"bars/{'upright' if upright else 'lying'}/{number}.png"
        )
    bars(False, random).save(folder / "new/a.png")
    exif = Image.Exif()
    exif[0x0112] = 6  # stored lying, and shown upright
    bars(False, random).resize((48, 48)).save(folder / "new/b.jpg", exif=exif)
    output = ropeway(RELEASE, cwd=folder)
    assert output.stderr == ""
    return folder, connect(f"sqlite:///{folder / 'mlflow.db'}")


def test_a_release_is_a_parent_with_a_child_for_each_stage_and_their_lineage(released):
    _, client = released
    parent, *children = runs(client)[:8]
    children.sort(key=lambda run: STAGES.index(run.data.tags["stage.name"]))
    assert [run.data.tags["stage.name"] for run in children] == STAGES
    assert {run.data.tags["mlflow.parentRunId"] for run in children} == {parent.info.run_id}
    ids = dict(zip(STAGES, (run.info.run_id for run in children), strict=True))
    files = Path(client.download_artifacts(parent.info.run_id, "pipeline", "."))
    assert Image.open(files / "graph.png").width > 500
    onnx = f"runs:/{ids['export']}/model.onnx"
    lineage = json.loads((files / "lineage.json").read_text())["stages"]
    assert (
        lineage["export"]["outputs"]["onnx"]
        == lineage["register"]["inputs"]["pipeline.onnx"]
        == onnx
    )
    version = client.get_model_version_by_alias("ropeway", "candidate")
    assert (version.run_id, version.tags["input.pipeline.onnx"]) == (ids["train"], onnx)


def test_the_server_onnx_runtime_and_predict_agree_on_a_sideways_jpeg(released, tmp_path):
    folder, client = released
    ropeway(
        f"pipeline=predict from_run=latest input=new pipeline.output={tmp_path}/p.csv", cwd=folder
    )
    predicted = {
        row["class"]: float(row["probability"])
        for row in csv.DictReader(Path("p.csv").read_text().splitlines())
    }
    assert list(predicted) == ["lying", "upright"]

    files = sorted((folder / "new").iterdir())
    pixels = np.asarray(Image.open(files[0]))
    with model_server("models:/ropeway@candidate", client.tracking_uri) as ask:
        encoded = [base64.b64encode(x.read_bytes()).decode() for x in files]
        as_files, as_array = (
            ask(inputs=x)["predictions"] for x in (encoded, [pixels.tolist()] * 2)
        )
        assert "reads values from 0 to 255" in str(ask(inputs=[(pixels / 255).tolist()]))
    assert as_array[0] == as_files[0]
    for served, (name, probability) in zip(as_files, predicted.items(), strict=True):
        assert (sum(served.values()), served[name]) == pytest.approx((1, probability), abs=1e-5)

    (file,) = (folder / "mlruns").rglob("model.onnx")
    session = onnxruntime.InferenceSession(file)
    shown = Image.open(files[1]).transpose(Image.Transpose.ROTATE_270).resize((12, 12))
    (found,) = session.run(["probabilities"], {"inputs": np.array([pixels, shown], np.float32)})
    names = json.loads(session.get_modelmeta().custom_metadata_map["ropeway"])["class_names"]
    assert [names[index] for index in found.argmax(axis=1)] == list(predicted)
    assert found[0, 0] == pytest.approx(predicted["lying"], abs=1e-5)

    shutil.copyfile(files[1], "photo.jpg")
    names = run_beside_the_export(blocks(ROOT / "docs/trained-models.md", "python")[-1], folder)
    assert names["probabilities"][0] == pytest.approx([*as_files[1].values()], abs=1e-5)


def test_the_model_loads_in_python_and_holds_no_pickle(released):
    import mlflow.pyfunc

    folder, client = released
    path = Path(client.download_artifacts(runs(client)[2].info.run_id, "model", "."))
    kinds = {file.suffix for file in path.rglob("*.*")} - {".pyc"}  # from serving it
    assert kinds == {".py", ".json", ".yaml", ".txt", ".safetensors", ".stablehlo"}
    assert all(
        "==" in line and "ropeway" not in line for line in (path / "requirements.txt").open()
    )
    model, file = mlflow.pyfunc.load_model(str(path)), folder / "new/a.png"
    from_file = model.predict(np.array([file.read_bytes()], object))
    assert from_file.equals(model.predict(np.array([Image.open(file)], np.float64)))
    assert (
        list(from_file) == model.metadata.get_output_schema().input_names() == ["lying", "upright"]
    )
    with pytest.raises(ValueError, match="the model reads 12×12×3"):
        model.predict(np.zeros((1, 5)))
    with pytest.raises(ValueError, match=r"from 0 to 255\. Multiply them by 255"):
        model.predict(np.array([Image.open(file)]) / 255)


def test_only_what_changed_runs_and_a_closed_gate_registers_nothing(released):
    folder, client = released
    again = states(ropeway(f"{RELEASE} pipeline.alias=champion", cwd=folder).stdout)
    assert again == dict.fromkeys(STAGES, "reused") | {"register": "ran"}
    assert sum("stage.reused" in run.data.tags for run in runs(client)) == 6

    ropeway(
        RELEASE.replace("release", "train") + " optimizer.lr=0 tracking.run_name=poor", cwd=folder
    )
    closed = ropeway(
        "pipeline=release from_run=poor pipeline.metric=loss pipeline.threshold=9",
        cwd=folder,
        code=1,
    )
    assert re.search(
        "stage gate: The gate is closed.* does not beat .* ropeway@champion", closed.stderr
    )
    assert list(states(closed.stdout).values()) == [
        "reused",
        "given",
        "ran",
        "ran",
        "FAILED",
        "not run",
        "not run",
    ]
    (version,) = client.search_model_versions()
    longer = ropeway(f"resume {version.run_id} train.epochs=9", cwd=folder, code=2)
    assert "is in the model registry" in longer.stderr

    shutil.copyfile(folder / "new/a.png", folder / "bars/lying/0.png")
    count, foreseen = (
        len(runs(client)),
        ropeway(f"{RELEASE} pipeline.dry_run=true", cwd=folder).stdout,
    )
    assert states(foreseen) == dict.fromkeys(STAGES, "would run")
    assert (foreseen.count("data changed"), len(runs(client))) == (2, count)
