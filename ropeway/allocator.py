"""Making glibc's allocator keep its pages while a job computes.

XLA frees a step's temporary memory after each call. glibc would give it back to the kernel, and
the next call would pay a page fault for every 4 KiB of it.
"""

import ctypes
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # M_TRIM_THRESHOLD and so on, from malloc.h
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}  # never map a block apart, and never trim
_USUAL = {_MMAP_MAX: 65536, _TRIM_THRESHOLD: 2**26}
_NOTABLE_GROWTH, _WATCHING_SECONDS = 2**27, 0.05
_own: list[ctypes.CDLL] = []  # the C library, once this process's allocator is Ropeway's to tune


def use_one_heap() -> None:
    """Takes charge of the allocator of one of Ropeway's own processes, before it has threads.

    Only the main heap can hold large blocks. A user who has tuned the allocator is left alone.
    """
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        _own[:] = [ctypes.CDLL(None)]
        _set({_ARENA_MAX: 1})


@contextmanager
def keeping_freed_pages() -> Iterator[None]:
    """Keeps freed memory for the length of the block, in a process that called `use_one_heap`."""
    _set(_KEEPING)
    done = threading.Event()
    watcher = threading.Thread(target=_trim_holes, args=(done,), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
        _set(_USUAL)


def _trim_holes(done: threading.Event) -> None:
    """Gives the heap's unused pages back whenever the process outgrows what it has needed so far.

    A small, lasting block can split the hole that a step's temporary memory left. The next step
    then takes other pages, and the hole would stay in memory beside them.
    """
    if not _own:
        return
    import psutil  # late, as every command imports this module

    process, needed = psutil.Process(), 0
    while not done.wait(_WATCHING_SECONDS):
        if process.memory_info().rss > needed + _NOTABLE_GROWTH:
            _trim()
            needed = max(needed, process.memory_info().rss)


def _trim() -> None:
    for libc in _own:
        libc.malloc_trim(0)


def _set(options: dict[int, int]) -> None:
    _trim()
    for libc in _own:
        for option, value in options.items():
            libc.mallopt(option, value)
