"""Starting Python quickly, here or in another process."""

import atexit
import gc
import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


def python_command(function: str, *arguments: str, first: str = "pass") -> list[str]:
    """Returns a command that calls `module:function` in a new Python with this `sys.path`.

    `first` is a statement to run before anything is imported.
    """
    module, _, name = function.partition(":")
    script = (
        f"{first}; import json, sys; sys.path = json.loads(sys.argv[1]); "
        f"from {module} import {name}; {name}(*sys.argv[2:])"
    )
    return [sys.executable, "-P", "-c", script, json.dumps(list(map(str, sys.path))), *arguments]


def collect_garbage_rarely() -> None:
    """Makes the garbage collector run rarely, and skip the objects that are left at exit.

    Importing and tracing make millions of lasting objects, which each collection would walk.
    """
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables for the length of the block."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
