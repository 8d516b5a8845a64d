import jax
from flax import nnx


class SmallNet(nnx.Module):
    """Ropeway gives `input_shape`, `num_outputs` and `rngs`. The YAML file gives the rest."""

    def __init__(
        self, input_shape: tuple[int, ...], num_outputs: int, width: int, rngs: nnx.Rngs
    ) -> None:
        self.conv = nnx.Conv(input_shape[-1], width, (3, 3), use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(width, momentum=0.9, rngs=rngs)
        self.head = nnx.Linear(width, num_outputs, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.head(nnx.relu(self.norm(self.conv(images))).max(axis=(1, 2)))
