"""What a model sows is found, whatever its type and wherever in the model it is sown."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from ropeway.pipelines.training.network import Network

pytestmark = pytest.mark.filterwarnings("error:Using 'Module.sow")


class Penalty(nnx.Variable):
    pass


class Sower(nnx.Module):
    def __init__(self, kind):
        self.kind, self.scale = kind, nnx.Param(jnp.float32(2))

    def scaled(self, x):
        self.sow(self.kind, "size_loss", x.sum())
        return self.scale * x


class Model(nnx.Module):
    def __init__(self, kind):
        self.heads = nnx.Dict(a=Sower(kind), b=Sower(kind))
        self.stack = nnx.vmap(lambda _: Sower(kind))(jnp.zeros(2))

    def __call__(self, x):
        x = sum(head.scaled(x) for head in self.heads.values()) / len(self.heads)
        scan = nnx.scan(lambda x, each: each.scaled(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return scan(x, self.stack)


def forward(kind, function):
    network = Network(lambda rngs: Model(kind), lambda x: x)
    return network.call(function, network.initial_weights(0), jnp.ones(1))


@pytest.mark.parametrize("kind", [nnx.Intermediate, Penalty, "losses"])
def test_values_are_found_in_a_dict_and_in_a_scan(kind):
    found = forward(kind, lambda model, x: model(x))
    assert found.result == 8
    assert np.hstack(found.sown["size_loss"]).tolist() == [1, 1, 2, 4]


@pytest.mark.parametrize("way", ["pop", "capture"])
def test_a_task_may_collect_them_itself(way):
    def collect(model, x):
        head = model.heads["a"]
        if way == "capture":
            return nnx.capture(Sower.scaled, nnx.Intermediate)(head, x)[1]
        head.scaled(x)
        return nnx.pop(model, nnx.Intermediate)

    if not hasattr(nnx, way):
        pytest.skip(f"this Flax has no nnx.{way}")
    found = forward(nnx.Intermediate, collect)
    assert (jax.tree.leaves(found.result), found.sown) == ([1], {})
