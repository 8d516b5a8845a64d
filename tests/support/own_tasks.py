"""Small datasets of every kind, and the tasks and models that a user would write for them."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import ropeway
from ropeway import Examples, Source

COUNT, WORDS, TAGS, LENGTH = 150, 12, 3, 6


def using(dataset=None, model=None, task=None):
    """The overrides that choose these functions and classes."""
    targets = {"dataset": dataset, "model": model, "task": task}
    chosen = [f"{key}._target_={x.__module__}.{x.__name__}" for key, x in targets.items() if x]
    return " ".join(["model=mlp ~model.hidden ~model.dropout"] * bool(model) + chosen)


def _features(columns):
    """Inputs [COUNT, 5], and noisy linear functions of them [COUNT, columns]."""
    random = np.random.default_rng(0)
    inputs = random.normal(size=(COUNT, 5)).astype(np.float32)
    return inputs, inputs @ random.normal(size=(5, columns)) + random.normal(size=(COUNT, columns))


def two_classes():
    inputs, scores = _features(1)
    return Source(Examples(inputs, (scores[:, 0] > 0.5).astype(int)), ("no", "yes"))


def four_classes():
    inputs, scores = _features(4)
    return Source(Examples(inputs, scores.argmax(axis=1)))


def one_amount():
    inputs, scores = _features(1)
    return Source(Examples(inputs, 300_000 + 50_000 * scores[:, 0]))


def two_amounts():
    inputs, scores = _features(2)
    return Source(Examples(inputs, [900, 0] + [100, 0.01] * scores), label_names=("rent", "rate"))


def three_labels():
    inputs, scores = _features(3)
    return Source(Examples(inputs, scores > [0, 0.5, 1]), label_names=("calm", "sad", "loud"))


def masks():
    """Each pixel's class follows from its brightness. Masks have their first rows ignored."""
    random = np.random.default_rng(0)
    classes = random.integers(0, 3, (COUNT, 4, 4)).repeat(2, 1).repeat(2, 2).astype(np.uint8)
    images = (80 * classes + random.integers(0, 96, classes.shape)).astype(np.uint8)
    classes[np.arange(8) < random.integers(0, 7, (COUNT, 1))] = 255
    return Source(Examples(images[..., None], classes), max_value=255, ignore_label=255)


def unlabelled():
    inputs, scores = _features(3)
    return Source(Examples(np.c_[inputs, scores].astype(np.float32)))


def sentences():
    """A word's tag is the word's number modulo 3. Sentences are padded to one length."""
    random = np.random.default_rng(0)
    ids = random.integers(0, WORDS, (COUNT, LENGTH), np.int32)
    mask = np.arange(LENGTH) < random.integers(1, LENGTH + 1, (COUNT, 1))
    return Source(Examples({"ids": ids, "mask": mask}, np.where(mask, ids % TAGS, 0)))


def sequences():
    """Examples of [time, features], with one feature in thousands and one in tenths."""
    random = np.random.default_rng(0)
    inputs = random.normal([5000, 0.5], [1000, 0.1], (COUNT, LENGTH, 2)).astype(np.float32)
    return Source(Examples(inputs, (inputs[..., 1].mean(axis=1) > 0.5).astype(int)))


def counted():
    """Adds a line to a file in the working folder whenever it is read."""
    with Path("calls.txt").open("a") as file:
        file.write("read\n")
    return four_classes()


class Denoising(ropeway.Task):
    def losses(self, model, batch, keys):
        clean = batch["inputs"]
        noise = jax.vmap(lambda key: jax.random.normal(key, clean.shape[1:]))(keys)
        error = model(clean + 0.1 * noise) - clean
        return {"loss": (error**2).mean(axis=1), "mae": abs(error).mean(axis=1)}


class Counted(ropeway.Task):
    """Adds a line to a file in the working folder whenever a training step is traced."""

    def losses(self, model, batch, training):
        with Path("calls.txt").open("a") as file:
            file.write("traced\n" * training)
        return {"loss": (model(batch["inputs"]) ** 2).mean(axis=1)}


class Tagging(ropeway.Task):
    directions = {"accuracy": "max"}  # noqa: RUF012

    def losses(self, model, batch):
        logits, tags = model(batch["inputs"])["logits"], batch["labels"]
        loss = optax.softmax_cross_entropy(logits, jax.nn.one_hot(tags, TAGS))
        mask = batch["inputs"]["mask"]
        return {
            "loss": ropeway.Weighted(loss, mask),
            "accuracy": ropeway.Weighted(logits.argmax(axis=-1) == tags, mask),
        }


class Tagger(nnx.Module):
    """Reads a dict, returns a dict, and sows a penalty on its hidden values."""

    def __init__(self, rngs):
        self.embed = nnx.Embed(WORDS, 8, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(8, TAGS, rngs=rngs)

    def __call__(self, inputs):
        hidden = self.dropout(self.embed(inputs["ids"])) * inputs["mask"][..., None]
        self.sow(nnx.Intermediate, "size_loss", 0.1 * (hidden**2).mean(axis=(1, 2)))
        return {"logits": self.head(hidden)}


class Pixelwise(nnx.Module):
    def __init__(self, input_shape, num_outputs, rngs):
        self.conv = nnx.Conv(input_shape[-1], num_outputs, (3, 3), rngs=rngs)

    def __call__(self, x):
        return self.conv(x)


class Linear(nnx.Module):
    def __init__(self, input_shape, num_outputs, rngs):
        self.head = nnx.Linear(int(np.prod(input_shape)), num_outputs, rngs=rngs)

    def __call__(self, x):
        return self.head(x.reshape(len(x), -1))


class Sure(Linear):
    """Tells two classes by the sign of one input, with about this margin between the logits."""

    def __init__(self, input_shape, num_outputs, rngs, margin):
        super().__init__(input_shape, num_outputs, rngs)
        self.head.kernel[...] = jnp.array([[-margin / 2, margin / 2]])


class Noisy(Linear):
    """Adds noise of its own to its inputs, and sows that noise."""

    def __init__(self, input_shape, num_outputs, rngs):
        super().__init__(input_shape, num_outputs, rngs)
        self.rngs = rngs.fork()

    def __call__(self, x):
        noise = jax.random.normal(self.rngs(), x.shape)
        self.sow(nnx.Intermediate, "noise", noise)
        return super().__call__(x + noise)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.LayerNorm(8, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, keep_rngs=False, rngs=rngs)

    def __call__(self, x):
        return x + self.attention(self.norm(x))


class Scanned(nnx.Module):
    """Two attention blocks, whose parameters are stacked."""

    def __init__(self, input_shape, num_outputs, rngs):
        self.first = nnx.Linear(input_shape[-1], 8, rngs=rngs)
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(rngs(), 2))
        self.head = nnx.Linear(8, num_outputs, rngs=rngs)

    def __call__(self, x):
        through = nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)
        return self.head(through(self.first(x), self.blocks).mean(axis=1))


class Rematerialised(nnx.Module):
    def __init__(self, input_shape, num_outputs, rngs):
        self.first, self.block = nnx.Linear(input_shape[-1], 8, rngs=rngs), Block(rngs)
        self.head = nnx.Linear(8, num_outputs, rngs=rngs)

    def __call__(self, x):
        x = nnx.remat(lambda block, x: block(x))(self.block, self.first(x))
        return self.head(x.mean(axis=1))


class Recurrent(nnx.Module):
    def __init__(self, input_shape, num_outputs, rngs):
        self.rnn = nnx.RNN(nnx.GRUCell(input_shape[-1], 8, rngs=rngs))
        self.head = nnx.Linear(8, num_outputs, rngs=rngs)

    def __call__(self, x):
        return self.head(self.rnn(x, initial_carry=jnp.zeros((len(x), 8)))[:, -1])


def words():
    """The class follows from the last word but one."""
    ids = np.random.default_rng(0).integers(0, WORDS, (COUNT, LENGTH), np.int32)
    return Source(Examples({"ids": ids}, ids[:, -2] % TAGS))


class Reader(nnx.Module):
    def __init__(self, num_outputs, rngs):
        self.embed = nnx.Embed(WORDS, 8, rngs=rngs)
        self.rnn = nnx.RNN(nnx.LSTMCell(8, 8, rngs=rngs))
        self.head = nnx.Linear(8, num_outputs, rngs=rngs)

    def __call__(self, inputs):
        return self.head(self.rnn(self.embed(inputs["ids"]))[:, -1])


def membranes():
    """Masks of the size that a U-Net usually gets."""
    images = np.random.default_rng(0).integers(0, 256, (4, 512, 512, 1), np.uint8)
    return Source(Examples(images, images[..., 0] // 128), max_value=255)
