"""Several losses, each with its own layers and optimizer."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from ropeway.errors import UserError
from ropeway.pipelines.training.randomness import Randomness
from tests.support.driving import stage, train
from tests.support.matching import largest_difference
from tests.support.own_methods import GAN, Counting, TwoTurns
from tests.support.own_tasks import four_classes, using


def test_the_gan_takes_the_steps_of_a_plain_loop_in_optax():
    experiment = f"{GAN} train.steps=10 optimizers.critic_loss.lr=0.002 optimizer.b1=0.5"
    with stage(experiment) as built:
        network, batches, start = built.assembly.network, built.batches, built.assembly.weights()

    def through(player, x):
        for layer in 0, 2, 4:
            x = x @ player[f"layers.{layer}.kernel"] + player[f"layers.{layer}.bias"]
            x = nnx.leaky_relu(x) if layer < 4 else x
        return x

    def critic_loss(critic, generator, real, noise):
        on_real, on_fake = through(critic, real), through(critic, through(generator, noise))
        return (nnx.softplus(-on_real) + nnx.softplus(on_fake)).mean()

    def generator_loss(generator, critic, _, noise):
        return nnx.softplus(-through(critic, through(generator, noise))).mean()

    players = {
        name: {k.partition(".")[2]: x for k, x in start.params.items() if k.startswith(name)}
        for name in ("critic", "generator")
    }
    rules = {"critic": optax.adam(0.002, b1=0.5), "generator": optax.adam(0.001, b1=0.5)}
    states = {name: rule.init(players[name]) for name, rule in rules.items()}
    gradients = {"critic": jax.grad(critic_loss), "generator": jax.grad(generator_loss)}
    for step in range(10):
        now, batch = batches.first(step)
        real = network.preprocessing(batch["inputs"]).reshape(64, -1)
        keys = Randomness(now.key()).example_keys(64)
        noise = jax.vmap(lambda key: jax.random.normal(key, (16,)))(keys)
        for name, other in ("critic", "generator"), ("generator", "critic"):
            gradient = jax.jit(gradients[name])(players[name], players[other], real, noise)
            updates, states[name] = rules[name].update(gradient, states[name])
            players[name] = optax.apply_updates(players[name], updates)
    expected = {f"{name}.{k}": x for name, own in players.items() for k, x in own.items()}
    assert largest_difference(expected, start.params) > 5e-3
    assert largest_difference(train(experiment).weights, expected) < 1e-5


def test_statistics_change_once_in_a_step_and_a_counter_is_not_averaged():
    run = train(f"{using(four_classes, Counting, TwoTurns)} train.steps=5 train.ema=0.9")
    assert run.weights["calls"] == 5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optimizers.critic.lr=0.1", r"optimizers\.critic is not among.*critic_loss"),
        ("optimizers.critic_loss.lr=fast", r"optimizers\.critic_loss\.lr"),
        ("optimizers.critic_loss.beta=0.1", "beta"),
        ("train.accumulate=2", "each must see the update of the one before"),
        ("model.freeze=critic", "Every layer of the turn critic_loss is frozen"),
    ],
)
def test_mistakes(overrides, message):
    with pytest.raises(UserError, match=message):
        train(f"{GAN} train.steps=1 {overrides}")


@pytest.mark.parametrize(("keep", "is_last"), [("null", False), ("last", True)])
def test_the_last_weights_are_kept_on_request_though_they_are_worse(keep, is_last):
    overfits = "model=mlp optimizer=adam optimizer.lr=0.3 train.monitor=loss train.steps=10"
    run = train(f"{overfits} train.validate_every=1 train.keep={keep}")
    losses = run.history["val/loss"]
    best = min(losses, key=losses.get)
    assert best < 10
    assert int(run.tags["weights.step"]) == (10 if is_last else best)
    np.testing.assert_allclose(run.metrics["best/val/loss"], losses[10 if is_last else best])
