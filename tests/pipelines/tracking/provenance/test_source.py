"""Two versions of some modules differ for a function only if code that it uses differs."""

import pytest

from ropeway.pipelines.tracking.provenance.source import differing_files

FILES = {
    "mine.py": """
import numpy as np
from helpers import shrink as smaller, unused

LIMITS = {}
LIMITS["top"] = 5

class Net:
    def __init__(self): self.width = 8
    def __call__(self, x): return np.tanh(x)

class Task:
    def __init__(self): self.power = 2
    def losses(self, x): return abs(x)
    def scores(self, x): return self.finish(smaller(x))
    def finish(self, x): return np.minimum(x, LIMITS["top"]) ** self.power
""",
    "helpers.py": "def shrink(x): return x / 3\ndef unused(): return 4",
}


def after(old, new, roots):
    assert any(old in text for text in FILES.values())
    before = {name: text.encode() for name, text in FILES.items()}
    edited = {name: text.replace(old, new).encode() for name, text in FILES.items()}
    return differing_files(before, edited, roots)


@pytest.mark.parametrize(
    ("old", "new", "file"),
    [
        ("self.finish(", "-self.finish(", "mine.py"),
        ("minimum", "maximum", "mine.py"),
        ("= 5", "= 6", "mine.py"),
        ("power = 2", "power = 1", "mine.py"),
        ("import numpy as", "import jax.numpy as", "mine.py"),
        ("x / 3", "x / 2", "helpers.py"),
        ("x / 3", "x /", "helpers.py"),
    ],
)
def test_an_edit_to_what_a_method_uses_counts(old, new, file):
    assert after(old, new, ["scores"]) == [file]


@pytest.mark.parametrize(
    ("old", "new"),
    [("tanh", "sin"), ("width = 8", "width = 9"), ("abs(x)", "x"), ("4", "1"), (", unused", "")],
)
def test_an_edit_elsewhere_counts_only_for_the_whole_file(old, new):
    assert (after(old, new, ["scores"]), len(after(old, new, None))) == ([], 1)


@pytest.mark.parametrize("new", ["class Task:  # mine", 'class Task:\n    """Mine."""\n'])
def test_comments_and_docstrings_never_count(new):
    assert after("class Task:", new, ["scores"]) == after("class Task:", new, None) == []


def test_a_function_that_is_new_changes_no_earlier_result():
    assert after("def unused", "def added", ["added"]) == []
