"""The project's data. conf/dataset/my_data.yaml holds its settings."""

import numpy as np

import ropeway


def load(count: int, noise: float) -> ropeway.Source:
    """Returns points on three spirals. Ropeway cuts the validation and test splits from them."""
    random = np.random.default_rng(0)
    labels = np.arange(count) % 3
    radius = random.uniform(0.1, 1, count)
    angle = 2 * np.pi * labels / 3 + 4 * radius + random.normal(0, noise, count)
    inputs = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1)
    return ropeway.Source(ropeway.Examples(inputs, labels), class_names=("red", "green", "blue"))
