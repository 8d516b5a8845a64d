import jax
from flax import nnx
from sklearn.datasets import load_digits

import ropeway


class Denoising(ropeway.Task):
    """Learns to take Gaussian noise off images, which need no labels for that."""

    def __init__(self, noise: float) -> None:
        self.noise = noise

    def losses(self, model: nnx.Module, batch: dict, keys: jax.Array) -> dict[str, jax.Array]:
        clean = batch["inputs"]  # [batch, height, width, channels], already standardised
        noise = jax.vmap(lambda key: jax.random.normal(key, clean.shape[1:]))(keys)
        error = model(clean + self.noise * noise) - clean
        return {"loss": (error**2).mean(axis=(1, 2, 3)), "mae": abs(error).mean(axis=(1, 2, 3))}


def digits() -> ropeway.Source:
    """scikit-learn's digits, without their labels."""
    images = load_digits().images[..., None]
    return ropeway.Source(train=ropeway.Examples(images), input_kind="image")
