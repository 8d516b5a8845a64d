"""Setting up the process that runs a command, and turning its errors into messages."""

import io
import os
import sys
import traceback
from bdb import BdbQuit
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ropeway.allocator import use_one_heap
from ropeway.conf.credentials import redacted_error
from ropeway.errors import RopewayError, RunFailed
from ropeway.interpreter import collect_garbage_rarely
from ropeway.pipelines.reports.terminal import printable
from ropeway.pipelines.system.interrupts import handle_signals
from ropeway.tracebacks import in_users_code


@contextmanager
def users_errors_explained() -> Iterator[None]:
    """Turns an exception from the user's own code into a message with only their frames."""
    try:
        yield
    except BdbQuit:
        raise RunFailed("The debugger was left, which ends the run.") from None
    except Exception as error:
        is_handled = isinstance(error, RopewayError | BrokenPipeError)
        if is_handled or not (shown := in_users_code(error)):
            raise
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            whole = "".join(traceback.format_exception(error))
            raise RunFailed(f"{shown}\n\n{whole.rstrip()}") from None
        raise RunFailed(f"{shown}\nHYDRA_FULL_ERROR=1 shows the libraries' frames too.") from None


def prepare_process() -> None:
    """Sets up a process that runs a command: its signals, memory, output and import path."""
    handle_signals()
    collect_garbage_rarely()
    use_one_heap()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name must not fail a run in an ASCII locale
        sys.stdout.reconfigure(errors="replace")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # XLA's native logging
    sys.path.insert(0, str(Path.cwd()))  # so that `_target_` finds the user's modules


def message_of(error: BaseException) -> str:
    """Returns an error's message with its notes, without secrets or control characters."""
    # JAX adds a note about its traceback, which is not shown.
    notes = [x for x in getattr(error, "__notes__", []) if "JAX_TRACEBACK_FILTERING" not in x]
    return printable(redacted_error("\n".join([str(error), *notes])))
