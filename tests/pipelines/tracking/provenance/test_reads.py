"""A job depends on the files and variables that its code reads, and on no others."""

import importlib
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from ropeway.pipelines.tracking.provenance import dependencies, watch
from tests.support.driving import job

HEADER = "import concurrent.futures, glob, os, pathlib, tempfile, numpy, safetensors.numpy\n"


@pytest.fixture
def tags_after(monkeypatch):
    """Runs a module of the user's, and returns the tags for what it has read."""
    monkeypatch.syspath_prepend(Path.cwd())

    def run(text):
        Path("reader.py").write_text(HEADER + text)
        importlib.invalidate_caches()
        with watch.working_on(job("model._target_=reader.Net")):
            importlib.import_module("reader")
            states = dict(watch.current().reads.states)
        return dependencies.tags_of(states, job().config.tracking)

    yield run
    sys.modules.pop("reader", None)


def changed(tags, overrides="", **options):
    return dependencies.changed_since(tags, job(overrides).config.tracking, **options)


def write_arrays(value):
    Path("data").mkdir(exist_ok=True)
    np.save("data/a.npy", np.array([value]))
    save_file({"a": np.array([value])}, "data/a.safetensors")


@pytest.mark.parametrize(
    ("text", "file"),
    [
        ("open('data/a.npy', 'rb').close()", "data/a.npy"),
        ("(pathlib.Path(__file__).parent / 'data/a.npy').read_bytes()", "data/a.npy"),
        ("numpy.load('data/a.npy')", "data/a.npy"),
        (
            "[*concurrent.futures.ThreadPoolExecutor(1).map(numpy.load, ['data/a.npy'])]",
            "data/a.npy",
        ),
        ("safetensors.numpy.load_file('data/a.safetensors')", "data/a.safetensors"),
        (
            "safetensors.numpy.load_file(pathlib.Path('data', 'a.safetensors'))",
            "data/a.safetensors",
        ),
    ],
)
def test_a_file_counts_by_its_content(text, file, tags_after):
    write_arrays(1)
    tags = tags_after(text)
    write_arrays(1)
    assert changed(tags) == []
    write_arrays(2)
    assert changed(tags) == [file]


def test_a_file_that_was_missing_or_not_listed_counts_once_it_is_there(tags_after):
    Path("data").mkdir()
    tags = tags_after("glob.glob('data/*')\ntry: open('data/a.npy')\nexcept OSError: pass")
    assert changed(tags) == []
    write_arrays(1)
    assert changed(tags) == ["data", "data/a.npy"]


def test_a_search_of_the_project_does_not_depend_on_the_runs_in_it(tags_after):
    Path("outputs/first").mkdir(parents=True)
    tags = tags_after("[*pathlib.Path().rglob('vocabulary.txt')]")
    Path("outputs/second").mkdir()
    Path("mlflow.db").touch()
    assert changed(tags) == []
    Path("vocabulary.txt").touch()
    assert changed(tags) == ["the names in the working folder"]


def test_what_the_code_writes_itself_does_not_count(tags_after):
    text = """
with open('log', 'a') as log: log.write('a')
pathlib.Path('out').write_text('a'), pathlib.Path('out').read_text()
with tempfile.TemporaryDirectory() as folder:
    numpy.save(f'{folder}/a.npy', 1), numpy.load(f'{folder}/a.npy'), os.listdir(folder)
"""
    tags = tags_after(text)
    Path("log").unlink()
    Path("out").unlink()
    assert changed(tags) == []


def test_many_files_count_as_their_folder(tags_after):
    for number in range(300):
        (file := Path(f"data/{number % 100}/{number}")).parent.mkdir(parents=True, exist_ok=True)
        file.write_text("a")
    tags = tags_after("for name in sorted(glob.glob('data/*/*')): pathlib.Path(name).read_text()")
    assert (len(tags), changed(tags)) == (1, [])
    Path("data/99/299").write_text("bb")
    assert changed(tags) == ["data"]


@pytest.mark.parametrize("before", [None, "1"])
@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("os.getenv('SCA' + 'LE')", "$SCALE"),
        ("'SCALE' in os.environ", "$SCALE"),
        ("os.path.expandvars('$SCALE')", "$SCALE"),
        ("dict(os.environ).get('SCALE')", "the environment"),
    ],
)
def test_a_variable_counts_and_the_session_does_not(text, name, before, tags_after, monkeypatch):
    monkeypatch.setenv("SSH_TTY", "/dev/pts/1")
    if before:
        monkeypatch.setenv("SCALE", before)
    tags = tags_after(text)
    for variable in "SSH_TTY", "SHLVL", "SLURM_RESTART_COUNT", "TMPDIR":
        monkeypatch.setenv(variable, "9")
    assert changed(tags) == []
    monkeypatch.setenv("SCALE", "2")
    assert changed(tags) == [name]


def test_a_variable_of_the_session_counts_if_the_code_names_it(tags_after, monkeypatch):
    tags = tags_after("os.getenv('SLURM_ARRAY_TASK_ID')")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "3")
    assert changed(tags) == ["$SLURM_ARRAY_TASK_ID"]


def test_a_variable_that_the_code_sets_itself_is_as_the_command_had_it(tags_after):
    tags = tags_after("os.environ.setdefault('SCALE', '1'), os.environ['SCALE']")
    del os.environ["SCALE"]
    assert (len(tags), changed(tags)) == (1, [])


def test_a_short_secret_cannot_be_guessed_without_the_key_in_the_runs_folder(
    tags_after, monkeypatch
):
    monkeypatch.setenv("PIN", "1234")
    Path("pin").write_text("1234")
    tags = tags_after("os.environ['PIN'], pathlib.Path('pin').read_text()")
    assert changed(tags) == []
    assert changed(tags, "tracking.dir=elsewhere") == ["$PIN", "pin"]
    assert changed(tags, "tracking.dir=elsewhere", if_in_doubt=False) == []
