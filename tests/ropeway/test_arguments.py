"""Arguments by name."""

import pytest
from flax import nnx

from ropeway import arguments
from ropeway.errors import UserError


class Layer(nnx.Module):
    def __init__(self, width: "only a checker knows this", rngs, **settings):  # noqa: F722
        self.width = width


def test_a_constructor_gets_only_what_it_names_even_behind_flaxs_metaclass():
    assert arguments.taken(Layer, {"rngs": 1, "input_shape": 2}) == {"rngs": 1}
    assert arguments.lacking(Layer, rngs=1) == "width"
    assert arguments.lacking(Layer, 8, rngs=1) is None


def test_a_method_gets_what_it_names_or_with_kwargs_all():
    assert arguments.call(lambda data, b, c=3: (data, b, c), 0, a=1, b=2) == (0, 2, 3)
    assert arguments.call(lambda b, **rest: rest, a=1, b=2) == {"a": 1}
    assert arguments.asks_for(lambda **rest: 0, "a") and not arguments.asks_for(lambda b: 0, "a")


def test_a_method_that_needs_something_else_is_told_what_there_is():
    with pytest.raises(UserError, match=r"asks for epoch\. It may name only model, batch\."):
        arguments.call(lambda model, epoch: 0, model=1, batch=2)
