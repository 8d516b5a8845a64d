"""Making `breakpoint()` usable in the user's code, or saying why it cannot be."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ropeway.errors import UserError


@contextmanager
def before_breakpoints(prepare: Callable[[], None]) -> Iterator[None]:
    """Makes each `breakpoint()` in the block call `prepare` before Python's debugger starts."""

    def hook(*_arguments: object, **_named: object) -> None:
        import pdb

        prepare()
        pdb.Pdb(nosigint=True).set_trace(sys._getframe(1))

    before = sys.breakpointhook
    # Leave the hook alone if the user has chosen another debugger, or has turned breakpoints off.
    if before is sys.__breakpointhook__ and not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = hook
    try:
        yield
    finally:
        sys.breakpointhook = before


def refuse_in_a_worker() -> None:
    """Raises the error for a `breakpoint()` in a process that has no terminal."""
    frame = sys._getframe(2)
    raise UserError(
        f"The breakpoint() in {frame.f_code.co_filename}, line {frame.f_lineno}, is in a worker "
        "process, which has no terminal. Run the job alone: without -m, and with one stage."
    )
