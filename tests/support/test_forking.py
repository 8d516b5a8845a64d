"""A forked program cannot be told from one that a new interpreter runs."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.driving import ROOT
from tests.support.forking import warm_starts

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
REPORT = """
import atexit, json, os, sys
atexit.register(print, "at exit", file=sys.stderr)
facts = [sys.argv, sys.path, __name__, os.getcwd(), os.environ["GIVEN"], os.getppid(), input()]
print(json.dumps(["jax" in sys.modules, *facts, os.getsid(0) == os.getpid()]))
sys.exit(3)
"""
IS_FORKED = [sys.executable, "-c", "import sys; print('jax' in sys.modules)"]


@pytest.mark.parametrize(
    "program", [["report.py"], ["-m", "report"], ["-c", REPORT], ["-P", "-c", REPORT]]
)
def test_a_fork_sees_and_returns_what_a_new_interpreter_does(program):
    Path("folder").mkdir()
    Path("folder/report.py").write_text(REPORT)

    def outcome():
        done = subprocess.run(
            [sys.executable, *program, "a b"],
            env=os.environ | {"GIVEN": "é", "PYTHONPATH": "/elsewhere"},
            cwd="folder",
            input="typed\n",
            capture_output=True,
            text=True,
            start_new_session="-P" in program,
        )
        return *json.loads(done.stdout), done.stderr, done.returncode

    with warm_starts():
        is_forked, *forked = outcome()
    assert (is_forked, outcome()) == (True, (False, *forked))


def test_a_fork_starts_forks_and_a_signal_ends_it():
    script = f"import os, subprocess; subprocess.run({IS_FORKED}); os.kill(os.getpid(), 15)"
    with warm_starts():
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (done.stdout, done.returncode) == (b"True\n", -signal.SIGTERM)


def test_the_server_also_starts_outside_pytest_as_the_benchmarks_need():
    script = f"with tests.support.forking.warm_starts(): subprocess.run({IS_FORKED})"
    command = [sys.executable, "-c", f"import subprocess, tests.support.forking\n{script}"]
    assert subprocess.check_output(command, cwd=ROOT) == b"True\n"


@pytest.mark.parametrize(
    "setting", [{"JAX_ENABLE_X64": "1"}, {"PYTHONPATH": "hiding"}, {"PYTHONPATH": "another_copy"}]
)
def test_what_a_fork_would_miss_gets_a_new_interpreter(setting):
    Path("another_copy/ropeway").mkdir(parents=True)
    Path("hiding").mkdir()
    Path("hiding/pandas.py").write_text("raise ImportError")
    with warm_starts():
        assert subprocess.check_output(IS_FORKED, env=os.environ | setting) == b"False\n"
