"""A bare loop in stock JAX, with one jitted call a step: MODEL BATCH STEPS.

It runs in Ropeway's environment and borrows its plain Flax models, but none of its training.
"""

import functools
import sys
import time
from typing import Any

import fashion
import jax
import numpy as np
import optax
from flax import nnx

from ropeway.conf.build import build
from ropeway.conf.composer import Composer

name, size, steps = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
(images, labels), _, _ = fashion.splits()
config = Composer().job([f"model={name}"]).config.model
model = build(config, "model", input_shape=(28, 28, 1), num_classes=10, rngs=nnx.Rngs(0))
graph, params, rest = nnx.split(model, nnx.Param, ...)
optimizer = optax.sgd(0.01, momentum=0.9)


@functools.partial(jax.jit, donate_argnums=0)
def train(leaves: list[jax.Array], x: jax.Array, y: jax.Array) -> tuple[list[jax.Array], jax.Array]:
    params, rest, moments = jax.tree.unflatten(structure, leaves)

    def loss(params: Any) -> tuple[jax.Array, Any]:
        model = nnx.merge(graph, params, rest, copy=True)
        logits = model(x[..., None])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, y)
        return losses.mean(), (nnx.split(model, nnx.Param, ...)[2], logits.argmax(1) == y)

    gradients, (rest, hits) = jax.grad(loss, has_aux=True)(params)
    updates, moments = optimizer.update(gradients, moments)
    return jax.tree.leaves((optax.apply_updates(params, updates), rest, moments)), hits


# Flat, as walking Flax's state at every call would cost a small model much of its speed.
state, structure = jax.tree.flatten((params, rest, optimizer.init(params)))
hits = []
for step, rows in enumerate(np.random.default_rng(0).integers(len(images), size=(steps + 1, size))):
    if step == 1:
        jax.block_until_ready(state)
        started = time.perf_counter()
    state, hit = train(state, images[rows], labels[rows])
    hits.append(hit)
jax.block_until_ready(state)
print("speed", steps * size / (time.perf_counter() - started))
print("accuracy", np.mean(hits[-10:]))
