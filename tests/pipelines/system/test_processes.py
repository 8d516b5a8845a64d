"""A command's workers start from a warm server, which ends with the command."""

import subprocess
import sys
from contextlib import suppress
from functools import partial

import psutil
import pytest

from tests.support.driving import is_gone, wait_for

PROGRAM = """
import os
from ropeway.pipelines.system.processes import Worker
STATE = '''(
    (modules := __import__("sys").modules)["jax._src.xla_bridge"].backends_are_initialized(),
    modules["os"].environ["PLACE"],
    modules["numpy.random"].randint(2**62),
    modules["os"].getppid(),
    modules["os"].getpid(),
)'''
for place in "ab":
    print(*Worker({"PLACE": place}, warm=True).submit(eval, STATE).result(), flush=True)
os.kill(os.getpid(), 9)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere each worker starts afresh")
def test_workers_have_jax_loaded_but_not_started_and_nothing_outlives_a_killed_command():
    # The output ends only once every process that could write to it has gone.
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, timeout=120)
    first, second = (line.split() for line in done.stdout.decode().splitlines())
    assert first.pop(2) != second.pop(2)  # each has NumPy's random numbers to itself
    assert (first[:2], second[:2], first[2]) == (["False", "a"], ["False", "b"], second[2])
    for pid in map(int, {*first[2:], *second[2:]}):
        with suppress(psutil.NoSuchProcess):
            wait_for(partial(is_gone, psutil.Process(pid)))
