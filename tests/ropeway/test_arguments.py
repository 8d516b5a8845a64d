"""Arguments by name."""

import re

import pytest
from flax import nnx

from ropeway import arguments
from ropeway.conf import build
from ropeway.conf.schema import Config
from ropeway.errors import UserError
from tests.support import tickets
from tests.support.driving import ROOT, stage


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


def test_the_manuals_table_has_what_each_component_is_offered(monkeypatch):
    offers = {}

    def noting(choose):
        def chosen(target, *args, **named):
            offered = named if choose is call else args[0]
            offers.setdefault(getattr(target, "__qualname__", ""), set()).update(offered)
            return choose(target, *args, **named)

        return chosen

    monkeypatch.setattr(build, "taken", noting(arguments.taken))
    monkeypatch.setattr(arguments, "call", noting(call := arguments.call))
    tickets.tickets().assign(age=lambda x: x.index % 50 + 0.5).to_csv("tickets.csv", index=False)
    given = f"{tickets.TABLE} dataset.text_columns=body dataset.normalize=true model=mixed"
    callback = "+callbacks.x._target_=tests.support.own.StopAt +callbacks.x.step=1"
    with stage(f"{given} optimizer=adam schedule=cosine {callback}") as built:
        measured = built.assembly.blueprint.facts.keys()
    found = {
        "Dataset": offers["load"] | {"input_kind"},
        "Model": offers["Mixed"],
        "Task": offers["Classification"] - measured | {"class_weights"},
        "`Task.measure`": offers["Classification.measure"],
        "`Task.losses`": offers["Classification.losses"],
        "Optimizer": offers["adam"],
        "Schedule": offers["cosine"],
        "Callback": offers["StopAt"],
        "Stage": offers["Train"] - Config.model_fields.keys() | {"device", "trained_with"},
    }
    rows = re.findall(r"(?m)^\| (.+?) \| (.+?) \|", (ROOT / "docs/own-code.md").read_text())
    assert {name: {*re.findall(r"`(\w+)`", x)} for name, x in rows if name in found} == found
