"""The project's model. conf/model/my_model.yaml holds its settings."""

import jax
from flax import nnx


class MyModel(nnx.Module):
    """Ropeway gives `input_shape`, `num_outputs` and `rngs`. The YAML file gives the rest."""

    def __init__(
        self, input_shape: tuple[int, ...], num_outputs: int, width: int, rngs: nnx.Rngs
    ) -> None:
        self.hidden = nnx.Linear(input_shape[-1], width, rngs=rngs)
        self.middle = nnx.Linear(width, width, rngs=rngs)
        self.head = nnx.Linear(width, num_outputs, rngs=rngs)

    def __call__(self, inputs: jax.Array) -> jax.Array:
        """Takes [batch, features], already standardised, to logits [batch, classes]."""
        x = nnx.relu(self.hidden(inputs))
        x = nnx.relu(self.middle(x))
        return self.head(x)
