"""Models and tasks with a fault on one marked line each."""

import jax.numpy as jnp
from flax import nnx

import ropeway


class Logarithm(nnx.Module):
    def __call__(self, x):
        return jnp.log(x)  # fault: layer


class Root(nnx.Module):
    def __call__(self, x):
        return x + jnp.sqrt((x - x) ** 2)  # fault: gradient


class Faulty(nnx.Module):
    def __init__(self, input_shape, num_outputs, fault, rngs):
        self.first, self.fault = nnx.Linear(input_shape[-1], 4, rngs=rngs), fault
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.middle = {"layer": Logarithm(), "gradient": Root()}.get(fault, Logarithm())
        self.head = nnx.Linear(4, num_outputs, rngs=rngs)

    def __call__(self, inputs):
        x = self.norm(self.first(inputs))
        # A masked infinity and a discarded NaN, neither of which is a fault.
        x = x + nnx.softmax(jnp.where(jnp.arange(4) > 0, x, -jnp.inf))
        x = x + jnp.where(True, 0, jnp.log(-1 - inputs[:, :1] ** 2))
        if self.fault in ("layer", "gradient"):
            x = self.middle(x)
        if self.fault == "validation" and self.norm.use_running_average:
            x = jnp.arccos(x + 9)  # fault: validation
        if self.fault == "shape":
            x = x @ jnp.ones((3, 3))  # fault: shape
        return self.head(x)


class Careless(ropeway.Task):
    def losses(self, model, batch):
        return {"loss": jnp.log1p(-2 - model(batch["inputs"]) ** 2).mean(axis=1)}  # fault: loss
