"""A task that mixes the examples of a batch gives one device's result, or is refused."""

import jax
import numpy as np
import pytest

import ropeway
from ropeway.devices.replicas import AXIS
from ropeway.errors import UserError
from ropeway.pipelines.training.gathering import is_divided
from ropeway.pipelines.training.mixing import Mixing
from ropeway.pipelines.training.signs import Signs
from tests.support import own_methods as methods
from tests.support import own_tasks as own
from tests.support.driving import TINY, assembly_of, stage, train
from tests.support.driving import ropeway as command
from tests.support.matching import assert_matches, largest_difference
from tests.support.own import callback
from tests.support.own_methods import GATHERING, HARMLESS, MIXING, formula
from tests.support.own_tasks import using
from tests.support.texts import SMALL_GPT, write_prose

SMALL = f"{using(own.four_classes, own.Linear)} train.batch_size=16"
DIVISIONS = ["parallel=data parallel.devices=4", "parallel=fsdp parallel.devices=2"]
DIVISIONS += ["train.accumulate=2"]


def prepare(overrides):
    with stage(overrides) as built:
        return built.plan


@pytest.mark.parametrize(
    ("name", "division"),
    [*((name, DIVISIONS[0]) for name in MIXING), *(("pairs", x) for x in DIVISIONS[1:])],
)
def test_mixing_without_gather_is_refused_with_the_cure(name, division):
    cure = "Set it to 1" if "accumulate" in division else "ropeway.gather"
    with pytest.raises(UserError, match=f"mixes the examples of a batch.*{cure}"):
        prepare(f"{SMALL} {formula(name)} {division}")


@pytest.mark.parametrize(("start", "end"), [(0, 0.01), (0.3, 0.8), (0.95, 2)])
def test_a_term_that_counts_only_for_a_time_is_found(start, end):
    task = f"{using(task=methods.Phase)} +task.start={start} +task.end={end} train.steps=1000"
    with pytest.raises(UserError, match="mixes the examples"):
        prepare(f"{SMALL} {task} {DIVISIONS[0]}")


def test_dropout_on_joined_views_is_named_as_the_cause():
    experiment = f"model=mlp {using(task=methods.Joined)} {DIVISIONS[0]}"
    with pytest.raises(UserError, match="Call the model once for each view"):
        prepare(experiment)
    assert prepare(f"{experiment} model.dropout=0")


@pytest.mark.parametrize("devices", [1, 4])
def test_a_model_that_mixes_predicts_whole_batches_without_padding(devices):
    experiment = f"{using(own.four_classes, methods.Centred)} train.batch_size=16"
    with stage(f"{experiment} parallel.devices={devices}") as built:
        assembly, weights = built.assembly, built.assembly.weights()
        split = assembly.data.train.select(slice(37))
        found = built.scorer.predictor()(weights, split)["logits"]
    batches = [split.take(x)["inputs"] for x in np.split(np.arange(37), [16, 32])]
    expected = np.concatenate([assembly.network.apply(weights, x) for x in batches])
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.slow
def test_a_task_that_takes_the_step_keeps_its_length(mlflow):
    command(f"{using(own.four_classes, own.Linear, methods.Clock)} train.steps=4")
    assert "hold only for 4 steps" in command("resume latest train.steps=8", code=2).stderr


def test_microbatches_cannot_gather():
    with pytest.raises(UserError, match=r"train\.accumulate=2 would change the loss"):
        prepare(f"{SMALL} {formula('gathered_pairs')} train.accumulate=2")


def test_one_device_takes_any_task_and_a_user_may_accept_the_difference():
    assert "note" not in prepare(f"{SMALL} {formula('pairs')}")
    plan = prepare(f"{SMALL} {formula('pairs')} {DIVISIONS[0]} train.allow_inexact=true")
    assert "another result than on one device" in plan["note"]


@pytest.mark.parametrize("name", HARMLESS)
def test_what_only_looks_like_mixing_is_accepted(name):
    assert "note" not in prepare(f"{SMALL} {formula(name)} {DIVISIONS[0]} {DIVISIONS[2]}")


@pytest.mark.parametrize(
    "experiment",
    [
        f"{TINY} model=lenet5",
        f"{TINY} model=mlp train.class_weights=balanced",
        f"{using(own.two_amounts)} model=mlp",
        f"{using(own.three_labels)} model=mlp",
        pytest.param(f"{using(own.masks)} model=unet model.levels=1", marks=pytest.mark.slow),
        pytest.param(f"{TINY} model=resnet_block", marks=pytest.mark.slow),
        pytest.param(f"{TINY} model=vit model.layers=1", marks=pytest.mark.slow),
        pytest.param(
            f"dataset=text dataset.path=prose.txt dataset.context=16 {SMALL_GPT}",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_no_built_in_task_or_model_shows_a_sign_of_mixing(experiment):
    write_prose()
    assembly = assembly_of(experiment)
    example = assembly.data.train.take(np.zeros(1, int))
    for training in True, False:
        mixing = Mixing(assembly.network, assembly.task, assembly.lesson, example, training)
        assert mixing.signs == Signs()


@pytest.mark.parametrize(
    ("name", "division"),
    [
        *((name, DIVISIONS[0]) for name in GATHERING),
        pytest.param("gathered_labels", DIVISIONS[1], marks=pytest.mark.slow),
        pytest.param(
            "gathered_labels",
            "device=mindspore_cpu device.threads=1 parallel.devices=2",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_gather_gives_one_devices_gradients_and_weights(name, division):
    assert_matches(f"model=mlp model.hidden=[8] {formula(name)}", division, 10, 1e-5)


@pytest.mark.parametrize("dtype", [np.int32, np.uint8, np.int8, np.uint32, bool, np.float32])
def test_gather_keeps_every_bit(dtype):
    rows = np.array([[2**31 - 1, -(2**31)], [2**24 + 1, -70_001], [0, 255]]).astype(dtype)
    with is_divided(True):
        gathered = jax.vmap(ropeway.gather, axis_name=AXIS)(rows)
    np.testing.assert_array_equal(gathered, [rows.ravel()] * 3, strict=True)


def test_the_matching_notices_pieces_that_see_only_their_own_rows():
    inexact = f"{DIVISIONS[0]} train.allow_inexact=true"
    with pytest.raises(AssertionError):
        assert_matches(f"model=mlp model.hidden=[8] {formula('pairs')}", inexact, 1, 1e-5)


@pytest.mark.parametrize(
    ("name", "devices"), [("gathered_pairs", 1), ("gathered_pairs", 4), ("centred", 4)]
)
def test_evaluation_takes_whole_batches_without_padding(name, devices):
    settings = f"{SMALL} {formula(name)} parallel.devices={devices} train.allow_inexact=true"
    with stage(settings) as built:
        assembly, weights = built.assembly, built.assembly.weights()
        split = assembly.data.train.select(slice(37))
        score = built.scorer.evaluator(weights, split).means["loss"]
    batches = [split.take(x) for x in np.split(np.arange(37), [16, 32])]
    losses = [
        assembly.task.formula(assembly.network.apply(weights, x["inputs"]), x["labels"])
        for x in batches
    ]
    assert score == pytest.approx(np.concatenate(losses).mean(), abs=1e-6)


@pytest.mark.parametrize("division", [DIVISIONS[0], DIVISIONS[2]])
def test_a_layer_that_keeps_a_statistic_of_its_own_rows_is_refused(division):
    with pytest.raises(UserError, match="would change the centre"):
        prepare(f"{using(own.four_classes, methods.Centring)} {division}")


def test_a_layer_that_gathers_keeps_one_devices_statistic():
    experiment = f"{using(own.four_classes, methods.GatheredCentring)} train.steps=3"
    alone, divided = train(experiment), train(f"{experiment} {DIVISIONS[0]}")
    assert abs(alone.weights["centre"]).max() > 0.01
    assert largest_difference(alone.weights, divided.weights) < 1e-6


def test_step_counts_whole_steps_and_is_fixed_in_evaluation():
    settings = "train.steps=4 train.log_every=1 train.validate_every=2 train.accumulate=2"
    history = train(f"{using(own.four_classes, own.Linear, methods.Clock)} {settings}").history
    assert history["train/now"] == {1: 0, 2: 1, 3: 2, 4: 3}
    assert history["val/now"] == history["val/end"] == {2: 4, 4: 4}


def test_a_callback_that_changes_the_task_is_told_of_step(monkeypatch):
    monkeypatch.setattr(methods.Clock.settings, "weight", 1.0)
    experiment = f"{using(own.four_classes, own.Linear, methods.Clock)} train.steps=4"
    with pytest.raises(UserError, match=r"Clock\.settings changed during training.*`step`"):
        train(f"{experiment} train.log_every=1 {callback(methods.Anneal)}")
