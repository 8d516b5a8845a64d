"""What holds for every task, built in or a user's own."""

import csv
import json
import re
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import pytest

from tests.support import own_tasks as own
from tests.support.driving import ropeway, runs, states, train
from tests.support.matching import assert_matches
from tests.support.own_tasks import using


@dataclass(frozen=True)
class Case:
    dataset: object
    model: object
    metrics: tuple  # beside the loss
    monitor: str
    sign: int  # 1 where a higher monitor is better
    task: object = None
    overrides: str = ""

    def __str__(self):
        targets = using(self.dataset, self.model, self.task)
        return f"{targets} optimizer=adam optimizer.lr=0.03 {self.overrides}"


CLASS_METRICS = "accuracy", "macro_f1", "balanced_accuracy", "roc_auc", "average_precision", "brier"
LABEL_METRICS = "micro_f1", "macro_f1", "average_precision", "brier"
CASES = {
    "classification": Case(own.two_classes, own.Linear, CLASS_METRICS, "accuracy", 1),
    "regression": Case(own.two_amounts, own.Linear, ("r2", "rmse", "mae"), "r2", 1),
    "multilabel": Case(own.three_labels, own.Linear, LABEL_METRICS, "micro_f1", 1),
    "segmentation": Case(own.masks, own.Pixelwise, ("miou", "dice", "accuracy"), "miou", 1),
    "denoising": Case(own.unlabelled, own.Linear, ("mae",), "loss", -1, own.Denoising),
    "tagging": Case(
        own.sentences, own.Tagger, ("accuracy", "size_loss"), "accuracy", 1, own.Tagging
    ),
}
each_task = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
SLOW = pytest.mark.slow


@each_task
@pytest.mark.parametrize("precision", ["fp32", "bf16", pytest.param("fp16", marks=SLOW)])
def test_it_learns_and_keeps_the_weights_that_are_best_by_its_own_metric(case, precision):
    run = train(f"{case} train.precision={precision} train.epochs=12")
    for split in "val", "test":
        found = {name.removeprefix(f"{split}/") for name in run.history if name.startswith(split)}
        assert found - {"examples"} == {"loss", *case.metrics}
    losses, scores = run.history["val/loss"], run.history[f"val/{case.monitor}"]
    assert losses[36] < 0.8 * losses[3]
    best = max(scores.values(), key=lambda score: case.sign * score)
    assert scores[int(run.tags["weights.step"])] == best
    assert "model.error" not in run.tags


@each_task
@pytest.mark.parametrize(
    "placement",
    [
        "parallel=data parallel.devices=4",
        "train.accumulate=4",
        pytest.param("parallel=data parallel.devices=2 train.accumulate=2", marks=SLOW),
        pytest.param("device=mindspore_cpu device.threads=1 parallel.devices=2", marks=SLOW),
    ],
)
def test_it_has_the_gradients_of_one_device_however_its_batch_is_cut(case, placement):
    assert_matches(f"{case} optimizer.lr=0.001", placement, steps=2, tolerance=1e-5)


@each_task
def test_its_scores_do_not_depend_on_how_a_split_is_cut(case):
    frozen = f"{case} optimizer.lr=0 train.steps=1"
    whole = train(f"{frozen} train.batch_size=30").metrics
    cut = train(f"{frozen} train.batch_size=8 parallel=data parallel.devices=4").metrics
    for name in "loss", *case.metrics:
        assert cut[f"test/{name}"] == pytest.approx(whole[f"test/{name}"], rel=1e-5)


@each_task
@pytest.mark.parametrize("device", ["interpreter", "openvino"])
def test_it_passes_parity_through_the_neutral_graph(case, device):
    run = train(f"{case} pipeline=parity pipeline.operators=none pipeline.steps=1 device={device}")
    assert run.tags["parity.verdict"] == "ok"


@each_task
def test_it_is_benchmarked(case, mlflow):
    ropeway(f"{case} pipeline=benchmark pipeline.mode=training pipeline.steps=3 parallel=data")
    metrics = runs(mlflow)[0].data.metrics
    assert metrics["benchmark/examples_per_second"] > 0
    errors = [x for name, x in metrics.items() if re.fullmatch(r"benchmark/\w+_error", name)]
    assert max(errors) < 1e-5


@pytest.mark.parametrize("mode", ["training", "inference"])
def test_augmented_batches_are_benchmarked(mode, mlflow):
    augmented = "model=mlp augment.mixup=0.4 augment.rotate=10"
    ropeway(f"{augmented} pipeline=benchmark pipeline.mode={mode} pipeline.steps=3")
    assert runs(mlflow)[0].data.metrics["benchmark/labels_agree"] == 1


@each_task
def test_it_is_swept_compared_resumed_released_and_served(case, mlflow):
    from mlflow.pyfunc import load_model

    ropeway(f"-m {case} optimizer.lr=0.00001,0.03 train.epochs=6 seed=0,1 sweep.workers=1")
    ropeway("compare --output report")
    compared = json.loads(Path("report/comparison.json").read_text())
    assert compared["metric"].endswith(f"val/{case.monitor}")
    assert [float(row["settings"]["optimizer.lr"]) for row in compared["rows"]] == [0.03, 1e-5]

    poor, _, good, _ = runs(mlflow)[1:]
    ropeway(f"resume {good.info.run_id} train.epochs=8")
    resumed = mlflow.get_run(good.info.run_id).data
    unbroken = train(f"{case} train.epochs=8 device.threads=1")
    assert resumed.metrics["test/loss"] == pytest.approx(unbroken.metrics["test/loss"], rel=1e-5)

    released = ropeway(f"pipeline=release from_run={good.info.run_id} pipeline.alias=champion")
    assert states(released.stdout)["register"] == "ran"
    gate = f"pipeline=gate from_run={poor.info.run_id} pipeline.beats=champion"
    assert re.search(f"val/{case.monitor} .* does not beat", ropeway(gate, code=1).stderr)

    inputs = jax.tree.map(lambda x: x[:3], case.dataset().train.inputs)
    fields = inputs if isinstance(inputs, dict) else {"inputs": inputs.astype(np.float32)}
    session = onnxruntime.InferenceSession(next(Path("mlruns").rglob("model.onnx")))
    names = [output.name for output in session.get_outputs()]
    exported = dict(zip(names, session.run(names, fields), strict=True))

    served = load_model(f"{good.info.artifact_uri}/model").predict(inputs)
    if isinstance(served, dict):
        assert served.keys() == exported.keys()
        for name, values in served.items():
            np.testing.assert_allclose(values, exported[name], rtol=1e-4, atol=1e-5)
    else:
        columns = [exported[x] for x in ("labels", "probabilities", "predictions") if x in exported]
        np.testing.assert_allclose(served, np.concatenate(columns, axis=1), rtol=1e-4, atol=1e-6)

    np.savez("new.npz", **fields)
    ropeway(f"pipeline=predict from_run={good.info.run_id} input=new.npz pipeline.output=new.csv")
    rows = list(csv.reader(Path("new.csv").read_text().splitlines()))[1:]
    assert [row[0] for row in rows] == ["1", "2", "3"]
    np.testing.assert_allclose(*_predicted_and_exported(rows, exported), rtol=1e-4, atol=1e-5)


def _predicted_and_exported(rows, exported):
    """The numbers of predictions.csv, and the same ones from ONNX Runtime."""
    from PIL import Image

    if "mask" in exported:
        return [Image.open(Path("new") / row[1]) for row in rows], exported["mask"]
    if rows[0][1] in ("no", "yes"):
        return [float(row[2]) for row in rows], exported["probabilities"].max(axis=1)
    wanted = ("labels", "probabilities") if "labels" in exported else exported
    columns = np.concatenate([exported[name].reshape(3, -1) for name in wanted], axis=1)
    return np.array(rows, float)[:, 1:], columns
