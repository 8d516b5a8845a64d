"""A model is never scored on what it trained on. Its labels are coin flips, so skill is a leak."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ropeway.pipelines.tracking.client import connect
from tests.support.driving import ropeway, runs

pytestmark = pytest.mark.slow
COINS = "dataset=table dataset.path=coins.csv dataset.label_column=side model=mlp optimizer=adam "
COINS += "optimizer.lr=0.003"
CHANCE = 0.65  # over three standard deviations above 0.5, for 120 examples


@pytest.fixture(scope="module")
def _trained(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("coins"), np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(600, 30)).round(2)).add_prefix("x")
    table.assign(side=random.choice(["heads", "tails"], 600)).to_csv(
        folder / "coins.csv", index=False
    )
    ropeway(f"{COINS} train.epochs=40 dataset.val_fraction=0 tracking.run_name=first", cwd=folder)
    return folder


@pytest.fixture
def client(_trained, tmp_path):
    """The store of a copy of the project, in which the table has since been sorted."""
    shutil.copytree(_trained, tmp_path, dirs_exist_ok=True)
    pd.read_csv("coins.csv").sort_values("x0").to_csv("coins.csv", index=False)
    return connect(f"sqlite:///{tmp_path / 'mlflow.db'}")


def scores(client):
    return runs(client)[-1].data.metrics


def test_sorted_rows_give_the_original_score_unless_the_training_split_is_named(client):
    original = scores(client)
    assert "keep their splits" in ropeway("pipeline=evaluate from_run=first").stdout
    assert scores(client)["test/accuracy"] == original["test/accuracy"] < CHANCE
    ropeway("pipeline=evaluate from_run=first pipeline.split=train")
    assert scores(client)["train/accuracy"] > 0.95


def test_a_run_that_starts_from_another_remembers_what_that_trained_on(client):
    only_a_few = "dataset.limit=32 train.steps=1 dataset.val_fraction=0"
    ropeway(f"{COINS} model.pretrained=first {only_a_few} tracking.run_name=second")
    assert scores(client)["test/accuracy"] < CHANCE
    pd.read_csv("coins.csv").sort_values("x1").to_csv("coins.csv", index=False)
    ropeway("pipeline=evaluate from_run=second")
    assert scores(client)["test/accuracy"] < CHANCE


def test_a_gate_compares_two_models_on_rows_that_neither_trained_on(client):
    ropeway("pipeline=register from_run=first pipeline.alias=champion")
    ropeway(f"{COINS} train.epochs=1 dataset.val_fraction=0.8 dataset.test_fraction=0")
    # The threshold closes the gate, whoever is luckier.
    closed = ropeway(
        "pipeline=gate from_run=latest pipeline.beats=champion pipeline.threshold=2", 1
    )
    assert "of 480 validation examples that it did not train on" in closed.stdout
    assert scores(client)["gate/holder/accuracy"] < CHANCE


def test_a_later_stage_keeps_the_weights_that_it_began_with_if_training_spoils_them(mlflow):
    ropeway("model=mlp train.epochs=3 tracking.run_name=good")
    ropeway("model=mlp model.pretrained=good optimizer.lr=3 train.steps=5")
    good, spoilt = (run.data for run in runs(mlflow))
    assert spoilt.metrics["val/accuracy"] < good.metrics["best/val/accuracy"] - 0.1
    assert spoilt.tags["weights.sha256"] == good.tags["weights.sha256"]


def test_a_moved_project_evaluates_resumes_and_reproduces_also_from_another_folder(
    _trained, tmp_path
):
    (old := tmp_path / "old").mkdir()
    shutil.copy(_trained / "coins.csv", old)
    ropeway(f"{COINS} train.epochs=1 tracking.run_name=first", cwd=old)
    new = old.rename(tmp_path / "new")
    ropeway("pipeline=evaluate from_run=first", cwd=new)
    assert "identical" in ropeway("reproduce first", cwd=new).stdout
    ropeway(f"resume first train.epochs=2 tracking.uri=sqlite:///{new}/mlflow.db")
    newer = new.rename(tmp_path / "newer")
    assert "after step 26" in ropeway("resume first train.epochs=3", cwd=newer).stdout
    assert not Path("coins.csv").exists()


def test_a_regression_starts_from_the_scores_of_the_run_that_it_is_given(mlflow):
    for name, least in ("all", 20), ("large", 160):
        area = np.random.default_rng(least).uniform(least, 200, 400)
        pd.DataFrame({"area": area, "rent": 10 * area}).to_csv(f"{name}.csv", index=False)
    rents = "dataset=table dataset.label_column=rent model=mlp optimizer=adam dataset.path="
    ropeway(f"{rents}all.csv train.epochs=5 tracking.run_name=all")
    ropeway("pipeline=evaluate from_run=all dataset.path=large.csv pipeline.split=val")
    ropeway(f"{rents}large.csv model.pretrained=all train.steps=1 optimizer.lr=1e-6")
    _, evaluated, tuned = runs(mlflow)
    assert tuned.data.metrics["best/val/rmse"] <= evaluated.data.metrics["val/rmse"] * 1.0001
