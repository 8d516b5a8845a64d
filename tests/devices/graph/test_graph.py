"""Translating steps into the neutral graph, and what the back ends compute from it."""

import functools
import json
import re

import jax
import numpy as np
import pytest

from ropeway.devices.ascend.samples import samples
from ropeway.devices.graph.ir import OPERATORS
from ropeway.devices.graph.recognition import keep_whole
from ropeway.devices.graph.translate import Translation
from ropeway.errors import UserError
from tests.support import graph_steps as steps
from tests.support.driving import TINY, opened, train
from tests.support.graph_cases import CASES, as_step
from tests.support.numpy_back_end import DEVICE, LOWERINGS
from tests.support.own import PLAIN

# The NumPy back end has only the core, so it runs every decomposition.
FOREIGN = {"openvino": "device=openvino", "core": DEVICE, "mindspore": "device=mindspore_cpu"}


@pytest.fixture(
    params=["openvino", "core", pytest.param("mindspore", marks=pytest.mark.slow)], scope="module"
)
def target(request):
    with opened(f"{FOREIGN[request.param]} device.threads=1") as target:
        yield target


@functools.cache
def in_jax(name):
    function, operands = CASES[name]
    return jax.jit(function)(*operands)


def assert_computes(target, function, operands, theirs):
    program = target.load(*as_step(function, operands, keep_whole))
    program.compile()
    program.write(operands)
    ours = program.run((), np.zeros((1, 1), np.float32))
    for (path, expected), found in zip(
        jax.tree.leaves_with_path(theirs), jax.tree.leaves(ours), strict=True
    ):
        np.testing.assert_allclose(
            found[0, 0], expected, 1e-4, 1e-4, err_msg=str(path), strict=True
        )


@pytest.mark.parametrize("name", CASES)
def test_lowerings_compute_what_jax_does(target, name):
    assert_computes(target, *CASES[name], in_jax(name))


def test_each_whole_operator_computes_what_its_decomposition_does(target):
    functions, operands = zip(*((x.function, x.operands) for x in samples()), strict=True)

    def every(*operands):
        return [function(*own) for function, own in zip(functions, operands, strict=True)]

    assert_computes(target, every, operands, jax.jit(every)(*operands))


@pytest.mark.slow
def test_the_cases_reach_every_operator():
    graphs = [Translation(*as_step(*case), 1, "any", ()).graph for case in CASES.values()]
    reached = {node.op for graph in graphs for node in graph.nodes}
    assert set(OPERATORS) - reached == {"all_reduce"}  # which the contract test has


def test_the_core_is_39_operators():
    assert sorted(OPERATORS) == sorted(LOWERINGS)
    assert len(LOWERINGS) == 39


def test_a_back_end_with_only_the_core_trains_as_xla_does():
    overrides = f"{TINY} {PLAIN} dataset.val_fraction=0.2 train.steps=4 train.log_every=1"
    ours, theirs = train(f"{overrides} {DEVICE}"), train(overrides)
    assert ours.tags["device.actual"] == "numpy"
    for name in "train/loss", "val/loss":
        assert ours.history[name] == pytest.approx(theirs.history[name], abs=1e-5)


def translated(overrides, replicas=1):
    return steps.translated(f"{TINY} {overrides}", replicas).graph


def test_the_saved_graph_names_layers_and_has_no_dead_node():
    saved = json.loads(translated(PLAIN).to_json())
    nodes = saved["nodes"]
    assert saved["format"] == 4
    assert {n["layer"] for n in nodes if n["op"] == "conv"} == {"conv", "depthwise", "strided"}
    assert {"batch_norm", "layer_norm", "dropout", "loss", "optimizer"} <= {
        n["layer"] for n in nodes
    }
    used = {name for n in nodes for name in n["inputs"]} | {
        *saved["outputs"],
        *saved["updates"].values(),
    }
    assert {n["name"] for n in nodes if n["op"] != "input"} <= used


def test_random_bits_and_schedules_stay_on_the_host():
    graph = translated("model=mlp optimizer=adam schedule=cosine", replicas=2)
    assert not [node for node in graph.nodes if node.dtype == "uint32" or node.op == "cos"]
    assert [node.shape for node in graph.fed if node.layer == "dropout"] == [(16, 128)]


def test_gradients_take_one_collective_and_batch_norm_two_more():
    traffic = translated("model=mlp", replicas=2).traffic(2)
    assert traffic["collectives_per_step"] == 1
    assert traffic["collective_bytes_per_step"] == 4 * (65 * 128 + 129 * 10)
    assert translated("model=resnet_block", replicas=2).traffic(2)["collectives_per_step"] == 3
    alone = translated("model=resnet_block train.sync_batch_norm=false", replicas=2)
    assert alone.traffic(2)["collectives_per_step"] == 1


def test_every_unsupported_primitive_is_listed_with_its_place():
    with pytest.raises(UserError) as caught:
        translated(PLAIN.replace("Plain", "Exotic"))
    assert re.search(r"sort in .*own\.py:\d+", str(caught.value))
    assert re.search(r"cumprod in layer running_product at .*own\.py:\d+", str(caught.value))
