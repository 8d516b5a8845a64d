"""Any step computes on shards what it does on whole arrays, and gathers only what it must."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ropeway.devices.jaxprs import equations_in
from ropeway.devices.replicas import AXIS, Replicas
from ropeway.devices.sharding.layout import Sharding
from ropeway.devices.sharding.transform import on_shards
from ropeway.devices.target import Signature
from tests.support.driving import opened

COUNT = 4
RANDOM = np.random.default_rng(0)
# No axis of "odd" divides, "stack" has three layers, and "bias" is small.
SHAPES = {"odd": (33, 37), "stack": (3, 37, 37), "square": (37, 64), "bias": (64,)}
PARAMS = {name: RANDOM.normal(0, 0.2, shape).astype("f4") for name, shape in SHAPES.items()}
# With fewer rows than columns, Muon would blow rounding errors up into whole directions.
ROWS = RANDOM.normal(size=(3, 256, 33)).astype("f4")
OPTIMIZERS = {
    "clipped adam": optax.chain(optax.clip_by_global_norm(0.1), optax.adam(1e-2, eps=1e-4)),
    "lamb": optax.lamb(1e-2, eps=1e-4),
    "adafactor": optax.adafactor(1e-2, min_dim_size_to_factor=8),
    "muon": optax.contrib.muon(1e-2, eps=1e-4),
    "if finite": optax.apply_if_finite(optax.sgd(0.1, 0.9), 3),
}


def loss(params, rows, dtype=np.float32):
    params, rows = optax.tree.cast((params, rows), dtype)
    layer = jax.checkpoint(lambda x, kernel: (jnp.tanh(x @ kernel), None))
    x, _ = jax.lax.scan(layer, rows @ params["odd"], params["stack"])
    tied = (x @ params["square"] + params["bias"]) @ params["square"].T
    return (tied**2).mean().astype("f4") + 1e-3 * (params["odd"] ** 2).sum().astype("f4")


def training(optimizer, count, dtype=np.float32):
    def step(state, _shared, rows):
        params, moments = state
        gradients = Replicas(count).mean(jax.grad(loss)(params, rows, dtype))
        updates, moments = optimizer.update(gradients, moments, params)
        return (optax.apply_updates(params, updates), moments), optax.tree.norm(gradients)

    return step, jax.device_get((PARAMS, optimizer.init(PARAMS)))


def run_sharded(step, state, rows, device="cpu", count=COUNT):
    with opened(f"device={device} device.threads=1 parallel=fsdp parallel.devices={count}") as own:
        program = own.load(step, Signature.of(state, (), rows[0]))
        program.compile()
        program.write(state)
        return program.run((), rows), program.read()


def collectives(step, state):
    """The shape of the whole array in each that moves numbers, by the collective's name."""
    sharding = Sharding(COUNT)
    trace = jax.make_jaxpr(on_shards(step, state, sharding), axis_env=[(AXIS, COUNT)])
    found = {"all_gather": [], "reduce_scatter": [], "psum": []}
    for x in equations_in(trace(sharding.shapes(state), (), ROWS[0, :2]).eqns):
        if x.primitive.name in found and x.invars[0].aval.dtype != bool:
            found[x.primitive.name].append(max(v.aval.shape for v in (*x.invars, *x.outvars)))
    return found


@given(st.lists(st.integers(1, 70), min_size=1, max_size=3), st.integers(2, 9), st.data())
def test_shards_and_pieces_join_to_the_array_that_they_were_cut_from(shape, count, data):
    x, sharding = RANDOM.random((*shape, 17), "f4"), Sharding(count)
    shards = [sharding.shard(x, n) for n in range(count)]
    assert {shard.shape for shard in shards} == {sharding.shapes(x).shape}
    if (axis := sharding.axis_of(x)) is None:
        assert x.size < 1024
        return
    np.testing.assert_array_equal(sharding.joined(shards, x).values, x)
    cut = data.draw(st.integers(1, count - 1))
    pieces = [sharding.piece(x, own).values for own in (range(cut), range(cut, count))]
    np.testing.assert_array_equal(np.concatenate(pieces, axis), x)
    np.testing.assert_array_equal(sharding.joined(shards[cut:], x, cut).values, pieces[1])


@pytest.mark.parametrize(
    ("name", "device", "count"),
    [
        *((name, "cpu", COUNT) for name in OPTIMIZERS),
        *(
            pytest.param(name, "mindspore_cpu", 2, marks=pytest.mark.slow)
            for name in ("clipped adam", "adafactor")
        ),
    ],
)
def test_an_optimizer_takes_the_steps_that_plain_jax_does(name, device, count):
    norms, found = run_sharded(*training(OPTIMIZERS[name], count), ROWS, device, count)
    step, expected = training(OPTIMIZERS[name], 1)
    step = jax.jit(step)
    for rows, ours in zip(ROWS, norms, strict=True):
        expected, norm = step(expected, (), rows)
        np.testing.assert_allclose(ours, norm, rtol=1e-5)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, expected)
    assert abs(found[0]["odd"] - PARAMS["odd"]).max() > 1e-3


@pytest.mark.parametrize("name", ["clipped adam", "lamb", "if finite"])
def test_an_elementwise_update_gathers_nothing(name):
    def update(state, _shared, _rows):
        updates, moments = OPTIMIZERS[name].update(state[0], state[1], state[0])
        return (updates, moments), ()

    found = collectives(update, training(OPTIMIZERS[name], COUNT)[1])
    assert found["all_gather"] == []
    assert set(found["psum"]) <= {()}
    assert name == "lamb" or len(found["psum"]) <= 3


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_stacked_layers_travel_one_at_a_time(dtype):
    found = collectives(*training(optax.sgd(0.1), COUNT, dtype))
    assert {len(shape) for shape in found["all_gather"] + found["reduce_scatter"]} == {2}
    assert len(found["reduce_scatter"]) == 3
    assert set(found["psum"]) == {(), (64,)}


def test_a_weight_with_the_shape_of_a_replicas_rows_is_not_taken_for_them():
    def step(table, _shared, rows):
        return table, [table + rows, table * jax.lax.axis_index(AXIS)]

    table, rows = RANDOM.random((40, 40), "f4"), RANDOM.random((1, COUNT * 40, 40), "f4")
    (sums, products), _ = run_sharded(step, table, rows)
    np.testing.assert_array_equal(sums[0], table + rows.reshape(COUNT, 40, 40))
    np.testing.assert_array_equal(products[0], table * np.arange(COUNT, dtype="f4")[:, None, None])


def test_what_the_padding_becomes_never_counts():
    def step(x, _shared, _rows):
        return x, [(1 / x).sum(), jnp.exp(x).sum(axis=0), jnp.isfinite(1 / x).all()]

    x = RANDOM.uniform(1, 2, (33, 37)).astype("f4")
    outputs, _ = run_sharded(step, x, ROWS[:1])
    for ours, expected in zip(outputs, step(x, (), ())[1], strict=True):
        np.testing.assert_allclose(ours[0, 0], expected, rtol=1e-6)


def pooled(kernel, rows):
    total = jax.vmap(lambda x: jax.lax.psum(x, "part"), axis_name="part", out_axes=None)
    return total(rows.reshape(2, -1, 33)).mean(0)[:, None] * kernel


def printing(kernel, rows):
    jax.debug.print("{}", (kernel**2).sum())
    return rows.mean(0)[:, None] * kernel


def narrow(kernel, rows):
    return (rows.mean(0)[:, None] * kernel).astype(jnp.bfloat16)


@pytest.mark.parametrize("change", [pooled, printing, narrow])
def test_unusual_operations_are_averaged_over_the_replicas_too(change):
    def step(kernel, _shared, rows):
        mean = Replicas(COUNT).mean(change(kernel, rows))
        return jax.lax.add(mean, mean).astype("f4"), ()

    own = [change(PARAMS["odd"], x).astype("f4") for x in np.split(ROWS[0], COUNT)]
    _, found = run_sharded(step, PARAMS["odd"], ROWS[:1])
    tolerance = 2**-8 if change is narrow else 1e-5
    np.testing.assert_allclose(found, 2 * np.mean(own, 0), rtol=tolerance, atol=1e-7)


def test_an_array_that_differs_between_the_replicas_is_the_first_ones():
    _, found = run_sharded(lambda _, __, rows: (rows, ()), ROWS[0, :64], ROWS[:1])
    np.testing.assert_array_equal(found, ROWS[0, :64])
