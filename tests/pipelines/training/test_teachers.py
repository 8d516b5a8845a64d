"""Frozen models that a task calls."""

import shutil

import jax
import numpy as np
import pytest

from ropeway import Source
from ropeway.errors import UserError
from ropeway.pipelines.trained.adapters import is_adapter
from tests.support import own_methods as methods
from tests.support.driving import assembly_of, needs_hub, ropeway, runs, stage, train
from tests.support.matching import assert_matches
from tests.support.own_methods import DISTILLATION
from tests.support.own_tasks import Linear, four_classes, using

SHOWN = f"model=mlp model.hidden=[8] {using(task=methods.Shown)} train.steps=4 train.log_every=1"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A teacher with another model, another size of input and other moments than its students."""
    own = "dataset.image_size=[12,12] dataset.mean=0.1 dataset.std=2"
    folder = tmp_path_factory.mktemp("large")
    run = train(f"model=mlp model.hidden=[300,64] {own} train.steps=40 tracking.dir={folder}")
    return run, run.journal.artifacts / "weights.safetensors"


def test_a_teacher_gets_its_own_preprocessing_and_is_named_in_the_tags(large):
    teacher, file = large
    student = train(f"{SHOWN} teachers.t={file}")
    assert student.metrics["test/teachers_loss"] == pytest.approx(teacher.metrics["test/loss"])
    assert student.tags["teachers.t.sha256"] == teacher.tags["weights.sha256"]


def test_a_teacher_is_sharded_and_is_no_constant_of_the_step(large):
    with stage(f"{SHOWN} teachers.t={large[1]} parallel=fsdp parallel.devices=2") as built:
        step, held = built.trainer.step, built.trainer.step.state_shapes().teachers["t"]
        pieces = built._target.info.sharding.shapes(held)
        assert max(x.size for x in pieces.values()) == max(x.size for x in held.values()) / 2
    with stage(f"{SHOWN} teachers.t={large[1]}") as built:
        step = built.trainer.step
        traced = jax.make_jaxpr(step)(step.state_shapes(), *built.batches.first())
    assert sum(np.size(x) for x in traced.consts) < 300


@pytest.mark.slow
@pytest.mark.parametrize(
    "placement",
    [
        "parallel=data parallel.devices=4",
        "parallel=fsdp parallel.devices=2",
        "device=mindspore_cpu device.threads=1 parallel.devices=2",
    ],
)
def test_distillation_matches_one_device(large, placement):
    assert_matches(f"{DISTILLATION} teachers.large={large[1]}", placement, 10, 1e-5)


def test_the_initial_weights_stay_what_they_were():
    settings = "model.dropout=0 train.validate_first=true train.validate_every=2"
    history = train(f"{SHOWN} teachers.t=initial {settings}").history
    first, *later = history["val/own_loss"].values()
    assert [*history["val/teachers_loss"].values()] == pytest.approx([first] * 3)
    assert abs(np.array(later) - first).min() > 1e-3


def test_a_teachers_layers_and_weights_can_be_reached():
    experiment = f"{using(four_classes, Linear, methods.Anchored)} teachers.t=initial"
    start = assembly_of(experiment).weights().params["head.kernel"]
    run = train(f"{experiment} train.steps=3")
    distance = abs(run.weights["head.kernel"] - start).sum()
    assert distance > 0.01
    found = [run.metrics[f"test/{name}"] for name in ("all", "kernel", "layer")]
    assert found == pytest.approx([distance, distance, 0], abs=1e-5)


def named_classes(names):
    return Source(four_classes().train, tuple(names))


def test_a_teacher_with_the_classes_in_another_order_is_refused():
    experiment = f"model=mlp {using(named_classes)} train.steps=1"
    file = train(f"{experiment} +dataset.names=abcd").journal.artifacts / "weights.safetensors"
    with pytest.raises(UserError, match="classes in another order"):
        train(f"{experiment} +dataset.names=dcba {using(task=methods.Shown)} teachers.t={file}")


@pytest.mark.slow
def test_another_seed_cannot_replace_the_initial_weights(mlflow):
    ropeway(f"{SHOWN} teachers.t=initial seed=3")
    assert "Another seed" in ropeway("pipeline=evaluate from_run=latest seed=1", code=2).stderr
    ropeway("pipeline=evaluate from_run=latest")
    trained, evaluated = (run.data.metrics["test/teachers_loss"] for run in runs(mlflow))
    assert evaluated == pytest.approx(trained)


def test_under_lora_the_initial_weights_hold_only_the_adapters(large):
    lora = f"model.hidden=[300,64] model.pretrained={large[1]} model.lora.rank=2"
    held = assembly_of(f"{SHOWN} teachers.t=initial {lora}").teachers["t"].shapes
    assert held
    assert all(map(is_adapter, held))


def test_the_average_lags_behind_in_training():
    history = train(f"{SHOWN} teachers.t=average train.ema=0.9 model.dropout=0").history
    own, taught = (np.array([*history[f"train/{x}_loss"].values()]) for x in ("own", "teachers"))
    gaps = abs(own - taught)
    assert gaps[0] < 1e-6 < min(gaps[1:])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("", r"asks for the teacher t\. Add teachers\.t=RUN"),
        ("teachers.t=average", r"Add train\.ema"),
        ("teachers.t=missing.safetensors", r"teachers\.t: .*missing\.safetensors"),
        (f"teachers.t={{}} {using(four_classes)}", "reads examples of"),
    ],
)
def test_mistakes(large, overrides, message):
    with pytest.raises(UserError, match=message):
        train(f"{SHOWN} {overrides.format(large[1])}")


@pytest.mark.slow
def test_another_teacher_is_another_job_and_cannot_take_over(large, mlflow):
    shutil.copy(large[1], "t.safetensors")
    command = f"{SHOWN} teachers.t=t.safetensors"
    ropeway(f"-m {command} seed=0,1")
    other = train("model=mlp train.steps=1").journal.artifacts / "weights.safetensors"
    shutil.copy(other, "t.safetensors")
    first = runs(mlflow)[1].info.run_id
    for arguments in f"resume {first} train.steps=6", f"pipeline=evaluate from_run={first}":
        assert "have changed since they taught" in ropeway(arguments, code=2).stderr
    ropeway(f"-m {command} seed=0,1")
    hashes = [x.data.tags.get("teachers.t.sha256") for x in runs(mlflow)]
    assert sorted(map(hashes.count, {*hashes} - {None})) == [2, 2]


@pytest.mark.slow
def test_a_teacher_from_the_hub_is_the_published_model():
    needs_hub()
    images = "dataset=synthetic dataset.shape=[32,32,3] dataset.train_size=64"
    assembly = assembly_of(f"{images} model=mlp teachers.t=timm/resnet18.a1_in1k")
    teacher = assembly.teachers["t"]
    assert teacher.network.preprocessing.input_shape == (224, 224, 3)
    assert teacher.arrays()["head.kernel"].shape == (512, 1000)
