"""Arrays that are written one at a time, and states that are staged in files."""

import mmap
import os
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ropeway.errors import UserError
from ropeway.pipelines.system import array_files
from ropeway.pipelines.system.array_files import Staging
from ropeway.pipelines.trained import checkpoints
from ropeway.pipelines.training.loop import Progress
from tests.support.driving import TINY, stage

ARRAYS = {
    "flag": np.array([True, False, True]),
    "count": np.array(7, np.int32),
    "turned": np.arange(6, dtype=np.float32).reshape(2, 3).T,
    "narrow": np.array([1.5, -2], jnp.bfloat16),
    "none": np.zeros((0, 2), np.float16),
}


@pytest.mark.parametrize("least", [0, 2**20])
def test_the_library_reads_what_is_written_and_the_reverse(least, monkeypatch):
    monkeypatch.setattr(array_files, "LEAST_MAPPED", least)
    with Path("ours").open("wb") as stream:
        array_files.write(stream, ARRAYS)
    save_file({name: np.array(x, order="C") for name, x in ARRAYS.items()}, "theirs")
    for found in load_file("ours"), array_files.read(Path("theirs")):
        for name, x in ARRAYS.items():
            np.testing.assert_array_equal(found[name], x, strict=True)
    assert isinstance(found["turned"].base, mmap.mmap) == (not least)


@pytest.mark.slow
def test_a_sharded_state_is_made_saved_and_loaded_without_being_whole_in_memory(monkeypatch):
    monkeypatch.setattr(array_files, "LEAST_MAPPED", 0)
    monkeypatch.setattr(array_files, "GROUP_BYTES", 2**24)
    model = f"model=mlp model.hidden={[512] * 24} optimizer=adam".replace(", ", ",")
    with stage(f"{TINY} {model} parallel=fsdp") as built:
        trainer, staging, file = built.trainer, Staging(Path()), Path("checkpoint.zip")
        expected = trainer.step.initial_state(built.assembly.weights())
        state = trainer.step.initial_state(built.assembly.weights(staging), staging)
        trainer.start(state, staging)
        tracemalloc.start()
        try:
            checkpoints.save(file, checkpoints.Checkpoint(trainer.read(), Progress()), Path())
            found = checkpoints.load([file], trainer.step.state_shapes()).state
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < sum(x.nbytes for x in jax.tree.leaves(expected)) / 8
    assert all(isinstance(x.base, mmap.mmap) for x in jax.tree.leaves(state))
    jax.tree.map(np.testing.assert_array_equal, found, expected)


def test_a_mapped_file_may_be_replaced_but_not_overwritten(monkeypatch):
    monkeypatch.setattr(array_files, "LEAST_MAPPED", 0)
    for name in "a", "b", "c":
        save_file({"x": np.ones((2, 3), np.float32)}, name)
        os.utime(name, (0, 0))
    replaced, overwritten = (array_files.read(Path(name))["x"].T for name in "ab")
    Path("c").replace("a")
    Path("b").write_bytes(Path("a").read_bytes())
    array_files.require_unchanged([replaced])
    with pytest.raises(UserError, match="b was overwritten while it was in use"):
        array_files.require_unchanged([overwritten])
