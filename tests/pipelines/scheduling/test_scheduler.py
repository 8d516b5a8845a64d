"""The leader's loop. The tests of whole sweeps and pipelines are in `tests/e2e`."""

import signal
import sqlite3
from contextlib import closing

import pytest

from tests.support.driving import TINY, runs, start, wait_for


@pytest.mark.slow
def test_a_sweep_that_is_stopped_while_the_store_is_locked_does_not_say_that_it_goes_on(mlflow):
    endless = f"-m {TINY} model=mlp train.epochs=1000000 seed=range(1) tracking.wait=1"
    with start(endless) as sweep:
        try:
            wait_for(lambda: len(runs(mlflow)) == 2)  # the parent, and the trial that it claims
            with closing(sqlite3.connect("mlflow.db", timeout=30)) as store:
                store.execute("BEGIN EXCLUSIVE")
                sweep.send_signal(signal.SIGINT)
                _, errors = sweep.communicate(timeout=300)
        finally:
            sweep.kill()
    assert sweep.returncode == 130, errors
    assert "Stopped by SIGINT" in errors
    assert "The sweep goes on" not in errors
