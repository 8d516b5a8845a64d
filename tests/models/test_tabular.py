"""`model=tabular`: its embedding of numbers, its members, and its recipe."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx

from ropeway.errors import UserError
from ropeway.models.columns import Numbers
from ropeway.models.tabular import Tabular
from ropeway.pipelines.tasks.classification import Classification
from tests.support import tables
from tests.support.driving import assembly_of, job, train

TABLE = "dataset=table dataset.path=t.csv dataset.label_column=label"


def model_of(outputs=3, features=4):
    sizes = {"members": 4, "layers": 2, "width": 16, "dropout": 0}
    return Tabular((features,), outputs, **sizes, rngs=nnx.Rngs(0))


def softened(x):
    return x / np.sqrt(1 + (x / 3) ** 2)


@pytest.mark.parametrize("outputs", [1, 3, 40])
def test_each_member_is_a_plain_perceptron(outputs):
    model, x = model_of(outputs), np.random.default_rng(0).normal(size=(5, 4)).astype("f4")
    (first, second), embedded = model.blocks, np.asarray(model.embed["features"](x))
    for block in model.blocks:
        block.bias[...] = jnp.linspace(-1, 1, 64)
    for member in range(4):
        own = slice(16 * member, 16 * member + 16)
        scaled = embedded * first.dense.scale[...][:, member, 0]
        hidden = np.maximum(scaled @ first.dense.kernel[...] + first.bias[...][own], 0)
        hidden = np.maximum(hidden @ second.dense.kernel[...] + second.bias[...][own], 0)
        expected = hidden @ model.head.kernel[...][member]
        np.testing.assert_allclose(model(x, by_member=True)[:, member], expected, atol=1e-5)
    np.testing.assert_allclose(model(x), model(x, by_member=True).mean(axis=1), atol=1e-6)


def test_training_minimises_the_mean_of_the_members_losses():
    model, task = model_of(), Classification("abc")
    batch = {"inputs": jax.random.normal(jax.random.key(0), (6, 4)), "labels": jnp.arange(6) % 3}
    each = model(batch["inputs"], by_member=True).swapaxes(0, 1)
    losses = [optax.softmax_cross_entropy_with_integer_labels(x, batch["labels"]) for x in each]
    found = [task.losses(model, batch, training, 0.0)["loss"] for training in (True, False)]
    np.testing.assert_allclose(found[0], np.mean(losses, axis=0), rtol=1e-5)
    assert (found[1] < found[0]).all()  # the loss is convex


def test_a_numbers_pieces_interpolate_between_its_edges():
    layer = Numbers("features", (2,), (1,), rngs=nnx.Rngs(0))
    known = np.c_[np.zeros(128), np.tile([-1, 0, 2, 5], 32)]
    for name, values in layer.measure(known).items():
        getattr(layer, name)[...] = jnp.asarray(values)
    layer.scale[...] *= 0
    layer.kernel[...] = jnp.zeros((1, 64, 8)).at[0, :, 0].set(jnp.arange(1, 65))
    x = np.linspace(-3, 9, 25)
    found = layer(jnp.array(np.c_[x + 7, x]))
    expected = np.interp(softened(x), softened(np.array([-1, 0, 2, 5])), [0, 1, 3, 6])
    np.testing.assert_allclose(found[:, 0], expected, atol=1e-5)
    np.testing.assert_allclose(found[:, -1], x + 7)
    assert np.isfinite(layer(jnp.array([[0, np.inf], [0, -1e30]]))).all()


def test_a_column_that_is_mostly_zero_gets_edges_among_its_other_values():
    column = np.r_[np.zeros(9900), np.linspace(1, 2, 100)]
    slopes = Numbers("features", (1,), None, rngs=nnx.Rngs(0)).measure(column[:, None])["slopes"]
    assert np.count_nonzero(slopes) > 25


def test_thousands_of_columns_make_a_small_model():
    shapes = nnx.state(nnx.eval_shape(lambda: model_of(features=5000)))
    assert sum(x.size for x in jax.tree.leaves(shapes)) < 200_000


def test_only_the_training_split_sets_the_scales_and_the_edges():
    def measured():
        table.to_csv("t.csv", index=False)
        assembly = assembly_of(TABLE)
        return assembly.data, assembly.blueprint.schema.preprocessing, assembly.weights().statistics

    table = pd.DataFrame(
        {"x": np.random.default_rng(0).lognormal(size=200), "label": [*"ab"] * 100}
    )
    table.loc[::40, "x"] *= 1e20
    data, scaling, edges = measured()
    low, median, high = table.x[data.train.rows].quantile([0.25, 0.5, 0.75])
    assert (*scaling.mean, *scaling.std) == pytest.approx((median, high - low))
    table.loc[np.r_[data.val.rows, data.test.rows], "x"] += 3
    jax.tree.map(np.testing.assert_array_equal, measured()[2], edges)
    assert all(x.any() for x in edges.values())


@pytest.mark.parametrize(
    ("rows", "batch_size", "epochs"), [(12, 4, 100), (100, 16, 100), (60_000, 256, 24)]
)
def test_the_recipe_follows_the_number_of_rows(rows, batch_size, epochs):
    np.savez("t.npz", x=np.random.default_rng(0).random((rows, 2)), y=np.arange(rows) % 2)
    composed = job("dataset=npz dataset.path=t.npz")
    settings = composed.config.train
    assert composed.choices["model"] == "tabular"
    assert (settings.batch_size, settings.epochs, settings.monitor) == (batch_size, epochs, "brier")


def test_the_users_settings_come_before_the_recipe():
    settings = job("dataset=diabetes model=tabular train.batch_size=7").config.train
    assert (settings.batch_size, settings.epochs, settings.monitor) == (7, 100, None)
    settings = job(
        "model=tabular model._target_=my.Own train.epochs=3 train.monitor=loss"
    ).config.train
    assert (settings.batch_size, settings.epochs, settings.monitor) == (128, 3, "loss")


def test_text_is_left_out_unless_it_is_named_and_then_refused():
    tables.customers().rename(columns={"churned": "label"}).to_csv("t.csv", index=False)
    assert assembly_of(f"{TABLE} model=tabular").blueprint.schema.text is None
    with pytest.raises(UserError, match="cannot read text"):
        train(f"{TABLE} model=tabular dataset.text_columns=remark")


@pytest.mark.slow
def test_narrow_steps_in_a_heavy_tailed_column_with_gaps_are_learnt():
    random = np.random.default_rng(0)
    x = random.uniform(0, 8, (2000, 2))
    table = pd.DataFrame(np.exp(2 * x), columns=["a", "b"]).assign(label=x[:, 0] % 2 > 1)
    table.assign(b=table.b.mask(random.random(2000) < 0.2)).to_csv("t.csv", index=False)
    settings = f"{TABLE} train.steps=300 train.batch_size=64 train.rivals=false"
    assert train(f"{settings} model.width=32").metrics["test/accuracy"] > 0.9
    assert train(f"{settings} model=mlp").metrics["test/accuracy"] < 0.75
