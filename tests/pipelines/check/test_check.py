"""The parts of `devices --check`: its cases, its count of operations, and its failures."""

import os
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from ropeway.errors import UserError
from ropeway.pipelines.check import arithmetic, cases
from ropeway.pipelines.check.report import Section
from ropeway.pipelines.check.suite import Suite
from tests.support.driving import composer, job, opened
from tests.support.own_tasks import using


def test_the_cases_have_every_shipped_class_of_model():
    files = cases.write_files(Path("a folder"), large=False)
    checked = {
        composer().job(case.overrides(files, large=large)).config.model.target
        for case in cases.CASES.values()
        for large in (False, True)
    }
    # The first two choose another model, and the check begins with the last.
    options = {*composer().groups["model"]} - {"auto", "torch", "resnet_block"}
    assert checked == {composer().setting("model._target_", [f"model={x}"]) for x in options}
    with pytest.raises(UserError, match=r"--models has no vti\. .*vit"):
        cases.chosen(["vti"])


def test_operations_are_counted_for_gradients_groups_strides_and_loops():
    def loss(x, kernel, matrix):
        layout = "NHWC", "HWIO", "NHWC"
        y = jax.lax.conv_general_dilated(x, kernel, (2, 2), "SAME", None, None, layout, 2)
        _ = y @ matrix  # which is never used
        return jax.lax.scan(lambda y, _: (y @ matrix, None), y, length=5)[0].sum()

    operands = np.ones((3, 8, 8, 4), "f4"), np.ones((3, 3, 2, 6), "f4"), np.ones((6, 6), "f4")
    by_hand = 2 * (3 * 4 * 4) * 6 * (3 * 3 * 2 + 5 * 6)
    assert arithmetic.operations(jax.make_jaxpr(loss)(*operands)) == by_hand
    with_gradients = jax.make_jaxpr(jax.value_and_grad(loss, (0, 1, 2)))(*operands)
    assert arithmetic.operations(with_gradients) == 3 * by_hand


class Faulty(nnx.Module):
    """Crashes in bf16 and is wrong in fp16, as a driver might be. Or it is never the same twice."""

    def __init__(self, num_outputs, rngs, drifts=False):
        self.head, self.drifts = nnx.Linear(20, num_outputs, rngs=rngs), drifts

    def __call__(self, x):
        if self.drifts:
            return self.head(x) * (1 + os.getpid() % 1000 / 1000)
        if x.dtype == jnp.bfloat16:
            os._exit(1)
        return self.head(x) * (1.2 if x.dtype == jnp.float16 else 1)


@pytest.mark.slow
def test_no_failure_hides_another_result(tmp_path):
    faulty = f"dataset=synthetic dataset.shape=[20] {using(model=Faulty)}"
    both = {
        "faulty": cases.Case(faulty, ""),
        "drifting": cases.Case(f"{faulty} +model.drifts=1", ""),
    }
    with opened("device=cpu") as target:
        device, section = job("device=cpu").config.device, Section()
        Suite(composer(), device, target.info, section, tmp_path, print).check_models(both)
    first, second = (line.strip("| ").split(" | ") for line in section.tables[0].splitlines()[2:])
    assert [cell == "FAILS" for cell in first[1:]] == [False, True, True, False]
    assert [cell == "FAILS" for cell in second[1:]] == [False, False, False, True]
    assert "crashed" in section.lines["faulty in bf16"]
    assert "The first to diverge is the output" in section.lines["faulty in fp16"]
    assert not section.passes


@pytest.mark.slow
def test_a_device_that_admits_one_process_is_checked_in_this_one(tmp_path, monkeypatch):
    monkeypatch.delattr("ropeway.pipelines.check.suite.Worker")
    with opened("device=cpu") as target:
        info = replace(target.info, capabilities=target.info.capabilities - {"benchmark"})
    section = Section()
    Suite(
        composer(), job("device=cpu").config.device, info, section, tmp_path, print
    ).check_replicas()
    assert section.passes
    assert section.lines["parity"].startswith("holds")
