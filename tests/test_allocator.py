"""Ropeway's own processes keep freed pages while a job runs, and no other program's do."""

import platform
import subprocess
import sys

import pytest

# The page faults of writing 100 MB for the second time.
PROGRAM = """
import resource, sys
from ropeway import allocator
if sys.argv[1] == "own":
    allocator.use_one_heap()
def faults():
    for _ in range(2):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        b"x" * 100_000_000
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
with allocator.keeping_freed_pages():
    print(faults() < 20)
print(faults() < 20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes only glibc")
@pytest.mark.parametrize(("kind", "kept"), [("own", "True False"), ("other", "False False")])
def test_pages_are_kept_only_in_the_block_of_an_own_process(kind, kept):
    output = subprocess.check_output([sys.executable, "-c", PROGRAM, kind], text=True)
    assert output.split() == kept.split()
