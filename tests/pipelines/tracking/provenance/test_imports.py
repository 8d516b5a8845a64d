"""The code that a job depends on is what it really loaded."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from ropeway.pipelines.tracking.provenance.code import changed_since, edited_files
from tests.support.driving import ROOT

# In a process of its own, as the watcher stays installed.
SCRIPT = """
import importlib, json, sys
sys.path.insert(0, ".")
from ropeway.pipelines.tracking.provenance import code, watch
watch.start()
for name in sys.argv[1:]:
    getattr(importlib.import_module(name), "work", int)()
print(json.dumps({name: code.loaded_by([f"{name}.work"]) for name in sys.argv[1:]}))
"""
WAYS = {
    "a statement": "import helper",
    "a statement in a function": "def work():\n import helper",
    "a computed name": "import importlib\nimportlib.import_module('hel' + 'per')",
    "a library": "import pydoc\npydoc.locate('helper.VALUE')",
    "another module": "import middle",
}


def write(**modules):
    for name, text in modules.items():
        file = Path(f"{name.replace('__', '/', 1)}.py")
        file.parent.mkdir(exist_ok=True)
        file.write_text(text)


def load(*modules):
    command = [sys.executable, "-c", SCRIPT, *modules]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def loaded(*modules):
    return json.loads(load(*modules).stdout)


def changed(entries):
    return changed_since({f"module.{name}": entry for name, entry in entries.items()})


@pytest.fixture(autouse=True)
def _on_the_path(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.parametrize("way", WAYS)
def test_a_helper_counts_even_if_an_earlier_job_has_loaded_it(way):
    write(helper="VALUE = 1", middle="import helper", mine=WAYS[way], bystander="")
    write(earlier="import helper, middle")
    entries = loaded("earlier", "mine")["mine"]
    assert entries.keys() == {"mine", "helper", "earlier", "middle"}
    write(bystander="edited = True")
    assert changed(entries) == []
    write(helper="VALUE = 2")
    assert changed(entries) == ["helper"]


@pytest.mark.parametrize(
    "text",
    [
        "import sys\nsys.path.insert(0, 'lib')\nimport helper",
        "from importlib.util import *\nspec = spec_from_file_location('helper', 'lib/helper.py')\n"
        "spec.loader.exec_module(module_from_spec(spec))",
    ],
)
def test_a_helper_off_the_path_is_recorded_with_its_file(text):
    write(lib__helper="VALUE = 1", mine=text)
    entries = loaded("mine")["mine"]
    assert (entries["helper"].split()[1], changed(entries)) == ("lib/helper.py", [])
    Path("lib/helper.py").unlink()
    assert changed(entries) == ["helper"]


def test_relative_imports_count_and_packages_count_by_their_versions():
    write(own____init__="", own__net="import yaml, json\nfrom . import part", own__part="")
    write(own__unused="")
    entries = loaded("own.net")["own.net"]
    assert entries.keys() == {"own", "own.net", "own.part", "yaml"}
    assert changed(entries) == []
    assert changed(entries | {"yaml": "version 0.1"}) == ["yaml"]


def test_a_module_that_was_missing_counts_once_it_is_there():
    write(mine="try:\n import optional\nexcept ImportError:\n pass")
    entries = loaded("mine")["mine"]
    assert changed(entries) == []
    write(optional="")
    assert changed(entries) == ["optional"]


def test_stale_bytecode_is_never_run_under_a_new_hash():
    write(mine="open('said', 'w').write('a')")
    subprocess.run([sys.executable, "-m", "compileall", "-q", "mine.py"], check=True)
    before = Path("mine.py").stat()
    write(mine="open('said', 'w').write('b')")
    os.utime("mine.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    loaded("mine")
    assert Path("said").read_text() == "b"


def test_a_helper_in_an_archive_counts_by_the_archive():
    def pack(text):
        with zipfile.ZipFile("lib.zip", "w") as archive:
            archive.writestr("helper.py", text)

    pack("VALUE = 1")
    write(mine="import sys\nsys.path.insert(0, 'lib.zip')\nimport helper")
    entries = loaded("mine")["mine"]
    assert changed(entries) == []
    pack("VALUE = 2")
    assert changed(entries) == ["helper"]


def test_python_keeps_its_own_import_function():
    write(mine="import builtins\nassert type(builtins.__import__) is type(len)")
    assert load("mine").stderr == ""


def test_edited_and_lost_modules_are_named_by_their_files():
    write(
        own____init__="", own__net="import sys\nsys.path.insert(0, 'lib')\nimport far, near, yaml"
    )
    write(lib__far="", near="")
    tags = {f"module.{name}": entry for name, entry in loaded("own.net")["own.net"].items()}
    assert edited_files(tags | {"module.yaml": "version 0.1"}) == []
    write(own____init__="# edited", lib__far="# edited")
    Path("near.py").unlink()
    assert edited_files(tags) == ["lib/far.py", "near.py", "own/__init__.py"]


def test_a_warning_during_an_import_still_names_the_line_that_imports():
    write(old="import warnings\nwarnings.warn('Use another', stacklevel=2)", mine="\nimport old")
    assert "mine.py:2: UserWarning: Use another" in load("mine").stderr
