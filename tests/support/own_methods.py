"""What a researcher would write: losses across the batch, teachers, and several losses."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import ropeway
from tests.support.own_tasks import Linear

ADAM = "optimizer=adam train.batch_size=64"
CONTRASTIVE = f"{ADAM} model=mlp task._target_=examples.contrastive.contrastive.Contrastive"
CONTRASTIVE += " +task.temperature=0.2 +task.noise=0.5"
DISTILLATION = f"{ADAM} model=mlp task._target_=examples.distillation.distillation.Distillation"
DISTILLATION += " +task.temperature=2 model.hidden=[32]"
GAN = f"{ADAM} model=mlp ~model.hidden ~model.dropout model._target_=examples.gan.gan.Players"
GAN += " task._target_=examples.gan.gan.Gan"


def _by_example(logits, labels):
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, logits.shape[1]))


def _partners(a, b):
    a, b = (x / jnp.linalg.norm(x, axis=1, keepdims=True) for x in (a, b))
    return _by_example(5 * a @ b.T, jnp.arange(len(a)))


def _alike(points, labels, is_odd):
    pull = (labels[:, None] == labels) & (is_odd[:, None] | is_odd)
    return (pull * (points @ points.T - 1) ** 2).mean(axis=1)


def _sorted(values):
    return jnp.sort(values) * jnp.linspace(0, 1, len(values))


# Each takes the logits and the labels of a piece of the batch.
MIXING = {
    "pairs": lambda x, y: _partners(x - 1, x + 1),
    "centred": lambda x, y: _by_example(x - x.mean(axis=0), y),
    "covariance": lambda x, y: _by_example(x, y) + ((x.T @ x / len(x)) ** 2).sum(),
    "rolled": lambda x, y: _by_example(x + 0.5 * jnp.roll(x, 1, axis=0), y),
    "reversed": lambda x, y: _by_example(x + x[::-1], y),
    "hardest": lambda x, y: _sorted(_by_example(x, y)),
    "first_row": lambda x, y: _by_example(x - x[0], y),
    "by_size": lambda x, y: _by_example(x, y) / len(x),
    "by_position": lambda x, y: _by_example(x, y) * (jnp.arange(len(x)) < 3),
    "half_gathered": lambda x, y: _by_example(x - x.mean(axis=0) + ropeway.gather(x).mean(), y),
    "free_bits": lambda x, y: _by_example(x, y) + jnp.maximum((x**2).mean(axis=0), 99).sum(),
    "idle_hinge": lambda x, y: _by_example(x, y) + nnx.relu(x.std(axis=0) - 99).sum(),
    "only_gradient": lambda x, y: _by_example(x + (z := x.std(0)) - jax.lax.stop_gradient(z), y),
}
HARMLESS = {
    "plain": _by_example,
    "picked": lambda x, y: -jax.nn.log_softmax(x)[jnp.arange(len(x)), y],
    "mean_of_rows": lambda x, y: jnp.full(len(x), _by_example(x, y).mean()),
}
GATHERING = {
    "gathered_pairs": lambda x, y: _partners(*ropeway.gather((x - 1, x + 1))),
    "gathered_labels": lambda x, y: _alike(*ropeway.gather((x, y * 70_001 - 99_999, y % 2 == 1))),
    "own_rows": lambda x, y: _by_example(x - ropeway.gather(x).mean(axis=0), y),
    "in_a_jit": lambda x, y: jax.jit(lambda x: _partners(x - 1, x + 1))(jax.jit(ropeway.gather)(x)),
}


class Formula(ropeway.Task):
    def __init__(self, name):
        self.formula = (MIXING | HARMLESS | GATHERING)[name]

    def losses(self, model, batch):
        return {"loss": self.formula(model(batch["inputs"]), batch["labels"])}


def formula(name):
    return f"task._target_={__name__}.Formula +task.name={name}"


class Centring(Linear):
    """Keeps a running mean of its inputs, as a codebook does."""

    def __init__(self, input_shape, num_outputs, rngs):
        super().__init__(input_shape, num_outputs, rngs)
        self.centre = nnx.BatchStat(jnp.zeros(input_shape))
        self.deterministic = False

    def rows(self, x):
        return x

    def __call__(self, x):
        outputs = super().__call__(x - self.centre[...])
        if not self.deterministic:
            self.centre[...] = 0.5 * self.centre[...] + 0.5 * self.rows(x).mean(axis=0)
        return outputs


class GatheredCentring(Centring):
    def rows(self, x):
        return ropeway.gather(x)


class Centred(Linear):
    def __call__(self, x):
        return super().__call__(x - ropeway.gather(x).mean(axis=0))


class Counting(Linear):
    def __init__(self, input_shape, num_outputs, rngs):
        super().__init__(input_shape, num_outputs, rngs)
        self.calls = nnx.BatchStat(jnp.zeros((), jnp.int32))

    def __call__(self, x):
        self.calls[...] += 1
        return super().__call__(x)


class TwoTurns(ropeway.Task):
    turns = {"first_loss": "head.kernel", "second_loss": "head.bias"}  # noqa: RUF012

    def losses(self, model, batch):
        return dict.fromkeys(self.turns, _by_example(model(batch["inputs"]), batch["labels"]))


class Joined(ropeway.Task):
    def losses(self, model, batch):
        both = model(jnp.concatenate([batch["inputs"], -batch["inputs"]]))
        return {"loss": _partners(*ropeway.gather(jnp.split(both + 1, 2)))}


class Anchored(ropeway.Task):
    """Measures how far the weights are from a teacher's, in three ways."""

    def losses(self, model, batch, teachers):
        teacher, x = teachers["t"], batch["inputs"]
        loss, ours = _by_example(model(x), batch["labels"]), nnx.state(model, nnx.Param)
        moved = jax.tree.map(jnp.subtract, ours, teacher.state(nnx.Param))
        return {
            "loss": loss,
            "all": 0 * loss + abs(moved["head"]["kernel"][...]).sum(),
            "kernel": 0 * loss + abs(model.head.kernel[...] - teacher.head.kernel).sum(),
            "layer": abs(teacher.head(x) - teacher(x)).sum(axis=1),
        }


class Clock(ropeway.Task):
    settings = SimpleNamespace(weight=1.0)

    def losses(self, model, batch, step, total_steps):
        loss = self.settings.weight * _by_example(model(batch["inputs"]), batch["labels"])
        return {"loss": loss, "now": 0 * loss + step, "end": 0 * loss + total_steps}


class Phase(ropeway.Task):
    """Mixes the examples only during a part of its training."""

    def __init__(self, start, end):
        self.start, self.end = start, end

    def losses(self, model, batch, step, total_steps):
        logits, share = model(batch["inputs"]), step / total_steps
        is_on = (self.start <= share) & (share < self.end)
        return {"loss": _by_example(logits - is_on * logits.mean(axis=0), batch["labels"])}


class Anneal:
    """A callback that tries to change the loss."""

    def __call__(self, event):
        if event.step >= 2:
            Clock.settings.weight = 0.5


class Shown(ropeway.Task):
    """Trains as usual, and shows what its teacher says."""

    def losses(self, model, batch, teachers):
        logits, taught = model(batch["inputs"]), teachers["t"](batch["inputs"])
        return {
            "loss": _by_example(logits, batch["labels"]) + 0.1 * ((logits - taught) ** 2).mean(1),
            "teachers_loss": _by_example(taught, batch["labels"]),
            "own_loss": _by_example(logits, batch["labels"]),
        }
