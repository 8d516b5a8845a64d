"""Models and optimizers that go beyond a stack of plain layers."""

import jax
import numpy as np
import optax
import pytest

from ropeway.devices.replicas import AXIS
from ropeway.errors import UserError
from ropeway.pipelines.training.losses import reduce_terms
from ropeway.pipelines.training.step import loss_gradient
from tests.support import own_tasks as own
from tests.support.driving import stage, train
from tests.support.own_tasks import using


def schedule_free(learning_rate):
    return optax.contrib.schedule_free(optax.sgd(learning_rate), learning_rate, b1=0.9)


@pytest.mark.slow
def test_a_schedule_free_optimizer_is_validated_and_saved_at_its_own_iterate():
    overrides = f"{using(own.four_classes, own.Linear)} train.steps=3 optimizer=sgd"
    overrides += f" optimizer._target_={__name__}.schedule_free ~optimizer.momentum"
    overrides += " ~optimizer.nesterov"
    with stage(overrides) as built:
        network, weights = built.assembly.network, built.assembly.weights()
        val, batches = built.assembly.data.val, built.batches

    def loss(params, batch):
        logits = network.apply(weights._replace(params=params), batch["inputs"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()

    rule, params = schedule_free(0.1), weights.params
    state = rule.init(params)
    for step in range(3):
        updates, state = rule.update(jax.grad(loss)(params, batches.first(step)[1]), state, params)
        params = optax.apply_updates(params, updates)
    expected = optax.contrib.schedule_free_eval_params(state, params)
    assert np.abs(expected["head.kernel"] - params["head.kernel"]).max() > 1e-3

    run = train(overrides)
    np.testing.assert_allclose(run.weights["head.kernel"], expected["head.kernel"], atol=1e-5)
    whole = val.take(np.arange(len(val)))
    assert run.metrics["val/loss"] == pytest.approx(float(loss(expected, whole)), rel=1e-5)


def test_weight_decay_spares_attention_biases_and_stacked_norm_scales():
    settings = "optimizer=sgd optimizer.lr=0.5 optimizer.weight_decay=1"
    with stage(f"{using(own.sequences, own.Scanned)} {settings}") as built:
        step, (now, _) = built.trainer.step, built.batches.first()
    ones = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), step.network.shapes)
    after = step.update(step.initial_state(ones), now, optax.tree.zeros_like(ones.params), {})
    assert ones.params["blocks.attention.query.bias"].ndim == 3
    assert ones.params["blocks.norm.scale"].ndim == 2
    for name, values in after.weights.params.items():
        assert (values == (0.5 if name.endswith(".kernel") else 1)).all(), name


@pytest.mark.parametrize("cut", ["parallel=data", "train.accumulate=2"])
def test_a_models_own_randomness_is_refused_if_the_batch_is_divided(cut):
    with pytest.raises(UserError, match=r"outside nnx\.Dropout.*task's `keys`"):
        train(f"{using(own.four_classes, own.Noisy)} {cut}")


def test_a_models_own_randomness_never_repeats_where_it_is_allowed():
    cut = "parallel=data parallel.devices=2 train.accumulate=2 train.allow_inexact=true"
    with stage(f"{using(own.four_classes, own.Noisy)} {cut}") as built:
        step, weights, (now, batch) = (
            built.trainer.step,
            built.assembly.weights(),
            built.batches.first(),
        )
    state = step.initial_state(weights)

    def noise(**changes):
        def drawn(batch):
            return step.forward(state, now._replace(**changes), batch).sown["noise"][0]

        halves = jax.tree.map(lambda x: x.reshape(2, -1, *x.shape[1:]), batch)
        return jax.vmap(drawn, axis_name=AXIS)(halves)

    draws = np.array([noise(), noise(microbatch=np.int32(1)), noise(step=np.int32(1))])
    assert len(np.unique(draws)) == draws.size


def test_a_model_with_only_dropout_gets_no_note_on_randomness():
    with stage(f"{using(own.four_classes)} model=mlp parallel=data") as built:
        assert "note" not in built.plan


@pytest.mark.slow
def test_a_masked_loss_and_a_sown_one_have_the_gradient_that_plain_jax_gives():
    with stage(using(own.sentences, own.Tagger, own.Tagging)) as built:
        step, weights, (now, batch) = (
            built.trainer.step,
            built.assembly.weights(),
            built.batches.first(),
        )
        assert "The model's size_loss is added to the loss." in built.plan["note"]
    terms, forward = step.gradients(step.initial_state(weights), now, batch)
    ids, mask = batch["inputs"]["ids"], batch["inputs"]["mask"]
    assert (ids.dtype, mask.dtype) == (np.int32, bool)
    kept = (forward.activations["dropout"] != 0) / 0.9

    def loss(params):
        hidden = params["embed.embedding"][ids] * kept * mask[..., None]
        logits = hidden @ params["head.kernel"] + params["head.bias"]
        by_word = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
        return (by_word * mask).sum() / mask.sum() + 0.1 * (hidden**2).mean()

    value, expected = jax.value_and_grad(loss)(weights.params)
    assert reduce_terms(jax.device_get(forward.result["loss"]), 1)[0].item() == pytest.approx(
        float(value), rel=1e-5
    )
    for name, gradient in loss_gradient(terms).items():
        np.testing.assert_allclose(gradient, expected[name], atol=1e-6)


def test_a_batch_of_nothing_but_padding_changes_no_weight():
    with stage(using(own.masks, own.Pixelwise)) as built:
        step, weights, (now, batch) = (
            built.trainer.step,
            built.assembly.weights(),
            built.batches.first(),
        )
    ignored = batch | {"labels": np.full_like(batch["labels"], 255)}
    after, _ = jax.jit(step)(step.initial_state(weights), now, ignored)
    jax.tree.map(np.testing.assert_array_equal, after.weights, weights)


@pytest.mark.slow
@pytest.mark.parametrize("model", [own.Rematerialised, own.Scanned, own.Recurrent])
@pytest.mark.parametrize(
    "side", ["parallel=data", pytest.param("train.precision=bf16", marks=pytest.mark.slow)]
)
def test_parity_takes_models_with_transforms_inside(model, side):
    parity = "pipeline=parity pipeline.operators=none pipeline.steps=1"
    run = train(f"{using(own.sequences, model)} {parity} {side}")
    assert run.tags["parity.verdict"] == "ok"
    assert "| gradient | head.kernel |" in (run.journal.artifacts / "reports/parity.md").read_text()
