"""Image files that a table names, and a model that reads any dict of inputs."""

import math
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
from flax import nnx
from PIL import Image

MIXED = "model=mlp model._target_=tests.support.photos.Mixed ~model.hidden ~model.dropout"


class Mixed(nnx.Module):
    def __init__(self, input_shape, num_outputs, rngs, category_counts=()):
        self.hidden = nnx.Linear(sum(map(math.prod, input_shape.values())), 16, rngs=rngs)
        self.head = nnx.Linear(16, num_outputs, rngs=rngs)

    def __call__(self, inputs):
        flat = [inputs[name].reshape(len(inputs[name]), -1) for name in sorted(inputs)]
        return self.head(nnx.tanh(self.hidden(jnp.concatenate(flat, 1).astype(jnp.float32))))


def write_photos(folder="photos", count=60, size=(8, 8), mode="RGB", seed=0):
    """Noisy pictures, dark or bright. Returns a table of their paths and of which they are."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    random = np.random.RandomState(seed)
    bright = random.randint(2, size=count)
    paths = [f"{folder}/{number:03}.png" for number in range(count)]
    for path, level in zip(paths, bright, strict=True):
        pixels = random.randint(100, size=(*size, 3)) + 150 * level
        Image.fromarray(pixels.astype(np.uint8)).convert(mode).save(path)
    return pd.DataFrame({"scan": paths, "label": np.where(bright, "bright", "dark")})
