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
# The MB that stay in memory after a block of 200 MB is freed behind one that lasts.
HOLE = """
import psutil
from ropeway import allocator
allocator.use_one_heap()
def resident():
    return psutil.Process().memory_info().rss // 10**6
with allocator.keeping_freed_pages():
    (trim := allocator.HoleTrimmer().after_step)()
    start = resident()
    for _ in range(2):
        temporary, lasting = b"x" * 200_000_000, b"x" * 5_000_000
        del temporary
        trim()
        print(resident() - start)
"""
pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes only glibc")


@pytest.mark.parametrize(("kind", "kept"), [("own", "True False"), ("other", "False False")])
def test_pages_are_kept_only_in_the_block_of_an_own_process(kind, kept):
    output = subprocess.check_output([sys.executable, "-c", PROGRAM, kind], text=True)
    assert output.split() == kept.split()


def test_a_hole_is_given_back_when_the_process_has_grown_and_kept_once_it_has_not():
    grown, steady = map(int, subprocess.check_output([sys.executable, "-c", HOLE]).split())
    assert grown < 50
    assert steady > 190
