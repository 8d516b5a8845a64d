"""What every target promises."""

import jax
import numpy as np
import pytest

from ropeway.devices.replicas import Replicas
from ropeway.devices.target import Signature
from tests.support.driving import opened

DEVICES = [("cpu", 1), ("cpu", 4), ("interpreter", 1), ("interpreter", 2), ("openvino", 1)]
DEVICES += [pytest.param(("mindspore_cpu", n), marks=pytest.mark.slow) for n in (1, 2)]
START = {"total": np.float32([1, 2, 3]), "calls": np.int32(0)}
ROWS = np.arange(5 * 8 * 3, dtype=np.float32).reshape(5, 8, 3) / 7
RATES = np.float32([1, 0.5, 2, -1, 3])


@pytest.fixture(params=DEVICES, ids=str, scope="module")
def loaded(request):
    name, count = request.param
    replicas = Replicas(count)

    def step(state, rate, rows):
        total = state["total"] + rate * replicas.mean(rows.mean(axis=0))
        noise = replicas.own_rows(jax.random.uniform(jax.random.key(rate.astype(int)), (8,)))
        return {"total": total, "calls": state["calls"] + 1}, {"sums": rows.sum(1), "noise": noise}

    with opened(f"device={name} parallel.devices={count} device.threads=1") as target:
        assert (target.info.name, target.info.replicas) == (name, count)
        program = target.load(step, Signature.of(START, RATES[0], ROWS[0]))
        program.compile()
        yield program, count


@pytest.fixture
def program(loaded):
    loaded[0].write(START)
    return loaded[0]


def test_state_is_carried_and_equal_on_every_replica(program, loaded):
    program.run(RATES[:2], ROWS[:2])
    program.run(RATES[2:], ROWS[2:])
    for replica in range(loaded[1]):
        state = program.read(replica)
        np.testing.assert_allclose(state["total"], [1, 2, 3] + RATES @ ROWS.mean(axis=1), 1e-6)
        assert (state["calls"], state["calls"].dtype) == (5, np.int32)


def test_outputs_come_by_step_and_replica(program, loaded):
    outputs = program.run(RATES, ROWS)
    np.testing.assert_allclose(outputs["sums"], ROWS.sum(2).reshape(5, loaded[1], -1), 1e-6)


def test_random_numbers_are_jaxs_own(program):
    noise = program.run(RATES[:1], ROWS[:1])["noise"]
    np.testing.assert_array_equal(noise.ravel(), jax.random.uniform(jax.random.key(1), (8,)))


def test_grouping_steps_changes_no_bit(program):
    program.run(RATES, ROWS)
    together = program.read()
    program.write(START)
    for index in range(5):
        program.run(RATES[index : index + 1], ROWS[index : index + 1])
    np.testing.assert_array_equal(program.read()["total"], together["total"])


def test_written_and_read_states_are_copies(program):
    before = program.read()
    program.run(RATES, ROWS)
    assert before["total"].tolist() == START["total"].tolist() == [1, 2, 3]


def test_the_program_can_be_read(program):
    assert program.listings()
    assert all(program.listings().values())
