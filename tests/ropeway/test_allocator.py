"""Ropeway's own processes keep freed pages while a job runs, and no other program's do."""

import platform
import subprocess
import sys

import pytest

# The fewest page faults in writing 100 MB several times, as the kernel may move pages meanwhile.
PROGRAM = """
import resource, sys
from ropeway import allocator
if sys.argv[1] == "own":
    allocator.use_one_heap()
def faults():
    counts = []
    for _ in range(5):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        b"x" * 100_000_000
        counts.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    return min(counts)
with allocator.keeping_freed_pages():
    print(faults() < 20)
print(faults() < 20)
"""
# The MB that stay in memory after 400 MB are freed behind a block that lasts, and then after a
# larger block has had to take other pages.
HOLE = """
import psutil, time
from ropeway import allocator
allocator.use_one_heap()
def resident():
    time.sleep(0.5)
    return psutil.Process().memory_info().rss // 10**6
with allocator.keeping_freed_pages():
    start = resident()
    temporary, lasting = b"x" * 400_000_000, b"x" * 5_000_000
    resident()
    del temporary
    print(resident() - start)
    temporary = b"x" * 410_000_000
    print(resident() - start)
"""
pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes only glibc")


@pytest.mark.parametrize(("kind", "kept"), [("own", "True False"), ("other", "False False")])
def test_pages_are_kept_only_in_the_block_of_an_own_process(kind, kept):
    output = subprocess.check_output([sys.executable, "-c", PROGRAM, kind], text=True)
    assert output.split() == kept.split()


def test_a_hole_is_kept_until_the_process_grows_beside_it():
    kept, grown = map(int, subprocess.check_output([sys.executable, "-c", HOLE]).split())
    assert kept > 390
    assert grown < 450
