"""One real command for each shipped pipeline, with a check of its result."""

import re
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn.datasets import load_digits

from ropeway.pipelines.tracking.client import connect
from tests.support.driving import ROOT, ropeway, runs

MLP = "model=mlp model.hidden=[32] optimizer=adam optimizer.lr=0.01 train.epochs=3"
DIGITS = load_digits()
IMAGES = DIGITS.images[..., None]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pipelines")


@pytest.fixture(scope="module")
def client(folder):
    return connect(f"sqlite:///{folder / 'mlflow.db'}")


@pytest.fixture(scope="module")
def command(folder, client):
    """Runs a command in the module's folder, and returns the last run that it has started."""

    def run(arguments, code=0):
        ropeway(arguments, code, cwd=folder)
        return runs(client)[-1]

    return run


@pytest.fixture(scope="module")
def trained(command):
    return command(f"{MLP} tracking.run_name=trained")


def artifact(run, name):
    return Path(run.info.artifact_uri.removeprefix("file://"), name)


def test_every_pipeline_has_a_test_here():
    shipped = {file.stem for file in ROOT.glob("conf/pipeline/*.yaml")}
    assert shipped <= {*re.findall(r"def test_([a-z]+)_", Path(__file__).read_text())}


def test_train_learns_digits(trained):
    assert trained.data.metrics["test/accuracy"] > 0.9


def test_evaluate_gives_the_runs_score(command, trained):
    run = command("pipeline=evaluate from_run=trained")
    assert run.data.metrics["test/loss"] == trained.data.metrics["test/loss"]


def test_predict_names_the_digits(command, trained, folder):
    np.save(folder / "new.npy", IMAGES)
    command("pipeline=predict from_run=trained input=new.npy pipeline.output=new.csv")
    assert (pd.read_csv(folder / "new.csv")["class"] == DIGITS.target).mean() > 0.9


def test_embed_gives_vectors_whose_neighbours_are_the_same_digit(command, trained, folder):
    np.save(folder / "new.npy", IMAGES)
    run = command("pipeline=embed from_run=trained input=new.npy")
    vectors = np.stack(pd.read_parquet(artifact(run, "embeddings.parquet"))["embedding"])
    nearest = np.square(vectors[:200, None] - vectors[200:]).sum(axis=2).argmin(axis=1)
    assert vectors.shape == (1797, 32)
    assert (DIGITS.target[200 + nearest] == DIGITS.target[:200]).mean() > 0.85


def test_export_gives_onnx_that_names_the_digits(command, trained):
    run = command("pipeline=export from_run=trained")
    session = onnxruntime.InferenceSession(artifact(run, "model.onnx"))
    (probabilities,) = session.run(["probabilities"], {"inputs": np.float32(IMAGES)})
    assert (probabilities.argmax(axis=1) == DIGITS.target).mean() > 0.9


def test_gate_closes_on_a_score_out_of_reach(command, trained):
    run = command("pipeline=gate from_run=trained pipeline.threshold=1.5", code=1)
    assert run.data.tags["gate.verdict"] == "closed"
    assert run.data.metrics["gate/accuracy"] == trained.data.metrics["best/val/accuracy"]


def test_register_gives_the_run_an_alias(command, trained, client):
    command("pipeline=register from_run=trained pipeline.name=digits")
    assert client.get_model_version_by_alias("digits", "candidate").run_id == trained.info.run_id


def test_release_registers_what_has_passed_its_checks(command, trained, client):
    command("pipeline=release from_run=trained pipeline.name=released")
    assert client.get_model_version_by_alias("released", "candidate").run_id == trained.info.run_id


def test_finetune_ends_no_worse_than_it_began(command, trained):
    too_fast = "optimizer.lr=3 pipeline.head_freeze=[dense.0] pipeline.freeze=[]"
    run = command(f"pipeline=finetune {MLP} model.pretrained=trained {too_fast}")
    assert run.data.metrics["best/val/accuracy"] >= trained.data.metrics["best/val/accuracy"]


def test_audit_finds_a_copy_with_another_label(command, folder):
    images = np.r_[IMAGES[:99], IMAGES[:1]]
    np.savez(folder / "copied.npz", x_train=images, y_train=np.r_[DIGITS.target[:99], 5])
    run = command("pipeline=audit dataset=npz dataset.path=copied.npz")
    assert len(pd.read_csv(artifact(run, "reports/duplicates.csv"))) == 2


def test_parity_finds_the_rounding_of_bf16_and_accepts_it(command):
    run = command(f"pipeline=parity {MLP} train.precision=bf16 pipeline.operators=none")
    assert run.data.tags["parity.verdict"] == "ok"
    assert run.data.metrics["parity/drift"] > 1e-6


def test_benchmark_times_a_device_that_agrees_with_its_reference(command):
    metrics = command(f"pipeline=benchmark {MLP} pipeline.steps=5").data.metrics
    assert metrics["benchmark/examples_per_second"] > 0
    assert metrics["benchmark/threads_default/labels_agree"] == 1


def test_generate_continues_a_text_that_was_learnt(command, folder):
    (folder / "letters.txt").write_text("abcdefgh" * 500)
    small = "model=gpt model.layers=1 model.width=16 model.heads=2 dataset.context=8"
    learnt = "optimizer=adam optimizer.lr=0.02 train.steps=60 train.batch_size=8"
    command(f"dataset=text dataset.path=letters.txt {small} {learnt} tracking.run_name=letters")
    greedy = "pipeline.prompt=abc pipeline.tokens=5 pipeline.temperature=0"
    run = command(f"pipeline=generate from_run=letters {greedy}")
    assert artifact(run, "generated.txt").read_text() == "abcdefgh"
