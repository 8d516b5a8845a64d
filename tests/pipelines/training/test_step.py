import math

import jax
import numpy as np
import pytest

from ropeway.devices.jaxprs import bodies_of
from ropeway.pipelines.assembly.factories import make_optimizer, make_schedule
from ropeway.pipelines.training.losses import reduce_terms
from ropeway.pipelines.training.state import LossScale
from tests.support.driving import TINY, job, stage, train
from tests.support.own import PLAIN

PARAMS = {"kernel": np.float32([[1, -2]]), "bias": np.float32([3])}
GRADIENTS = {"kernel": np.float32([[3, 0]]), "bias": np.float32([4])}


def updates(overrides, steps=1):
    config = job(overrides).config.optimizer
    rule = make_optimizer(config, {"kernel"})
    state = rule.init(PARAMS)
    for _ in range(steps):
        update, state = rule.update(
            GRADIENTS, state, PARAMS, learning_rate=config.lr, weight_decay=config.weight_decay
        )
    return [*update["kernel"][0].tolist(), *update["bias"].tolist()]


@pytest.mark.parametrize(
    ("overrides", "steps", "expected"),
    [
        ("optimizer=sgd", 2, [-0.3, 0, -0.4]),
        ("optimizer=momentum", 2, [-0.057, 0, -0.076]),
        ("optimizer=sgd optimizer.weight_decay=0.5", 1, [-0.35, 0.1, -0.4]),
        ("optimizer=sgd optimizer.clip_norm=1", 1, [-0.06, 0, -0.08]),
        ("optimizer=adam", 1, [-0.001, 0, -0.001]),
        ("optimizer=adamw optimizer.weight_decay=0.5", 1, [-0.0015, 0.001, -0.001]),
    ],
)
def test_updates_are_the_textbook_ones(overrides, steps, expected):
    assert updates(overrides, steps) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("schedule=constant", [1] * 8),
        ("schedule.warmup_steps=3", [0.25, 0.5, 0.75, 1, 1, 1, 1, 1]),
        ("schedule=step", [1, 1, 1, 1, 0.1, 0.1, 0.01, 0.01]),
        ("schedule=cosine", [(1 + math.cos(math.pi * n / 8)) / 2 for n in range(8)]),
        (
            "schedule=cosine schedule.warmup_steps=4",
            [0.2, 0.4, 0.6, 0.8, 1, 0.853553, 0.5, 0.146447],
        ),
    ],
)
def test_schedules(overrides, expected):
    schedule = make_schedule(job(overrides).config.schedule, 8)
    assert [float(schedule(n)) for n in range(8)] == pytest.approx(expected, abs=1e-6)


def first_step(overrides):
    with stage(f"{TINY} model=mlp {overrides}") as built:
        state = built.trainer.step.initial_state(built.assembly.network.initial_weights(0))
        return built.trainer.step, state, *built.batches.first()


def loss_of(outputs):
    return reduce_terms(outputs["loss"], 1)[0].item()


def test_label_smoothing_moves_weight_to_every_class():
    step, state, now, batch = first_step("train.label_smoothing=0.2")
    _, forward = jax.jit(step.gradients)(state, now, batch)
    logits = np.float64(forward.output)
    surprise = np.log(np.exp(logits).sum(1, keepdims=True)) - logits
    expected = 0.8 * surprise[np.arange(32), batch["labels"]].mean() + 0.2 * surprise.mean()
    assert loss_of(forward.result) == pytest.approx(expected, rel=1e-5)


def test_one_hot_labels_train_as_indices_do():
    results = [first_step(f"dataset.labels={kind}") for kind in ("index", "one_hot")]
    losses = [loss_of(jax.jit(step)(*arguments)[1]) for step, *arguments in results]
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)


def test_dropout_changes_with_the_step_and_the_seed():
    step, state, now, batch = first_step("")
    variants = now, now, now._replace(step=np.int32(1)), now._replace(seed=np.uint32(1))
    losses = [loss_of(jax.jit(step)(state, each, batch)[1]) for each in variants]
    assert losses[0] == losses[1]
    assert len(set(losses)) == 3


def test_an_fp16_overflow_skips_the_update_and_halves_the_scale():
    step, state, now, batch = first_step("train.precision=fp16")
    after, _ = jax.jit(step)(state._replace(loss_scale=LossScale(np.float32(2**24))), now, batch)
    assert after.loss_scale.value == 2**23
    jax.tree.map(np.testing.assert_array_equal, after[:2], state[:2])


def test_the_loss_scale_doubles_after_2000_good_steps():
    assert LossScale(8.0, 1998).adjusted(True) == (8, 1999)
    assert LossScale(8.0, 1999).adjusted(True) == (16, 0)


def product_types(jaxpr):
    """The types of the operands of every matrix product and convolution."""
    found = set()
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            found |= {operand.aval.dtype.name for operand in equation.invars}
        found = found.union(*map(product_types, bodies_of(equation)))
    return found


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", "bfloat16"), ("fp16", "float16")])
@pytest.mark.parametrize("model", ["model=resnet_block", "model=lenet5", PLAIN])
def test_half_precision_multiplies_in_half_forwards_and_backwards(model, precision, dtype):
    # On a processor with bf16, the native kernels would take the products' place.
    step, *arguments = first_step(f"{model} train.precision={precision} device.native=false")
    assert product_types(jax.make_jaxpr(step)(*arguments).jaxpr) == {dtype}


def test_the_check_of_the_products_sees_one_layer_that_is_left_in_float32(monkeypatch):
    monkeypatch.setattr("ropeway.pipelines.training.interception.cast", lambda tree, _: tree)
    step, *arguments = first_step("model=resnet_block train.precision=bf16 device.native=false")
    assert "float32" in product_types(jax.make_jaxpr(step)(*arguments).jaxpr)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_learns_and_keeps_float32_weights(precision):
    run = train(f"{TINY} model=mlp train.steps=60 train.precision={precision}")
    assert run.metrics["train/accuracy"] > 0.95
    assert {x.dtype.name for x in run.weights.values()} == {"float32"}
