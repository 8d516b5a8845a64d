"""The entry point of the command line, which turns errors into messages and exit codes."""

import io
import os
import sys
import traceback
from bdb import BdbQuit
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ropeway.allocator import use_one_heap
from ropeway.conf.composer import Composer
from ropeway.conf.credentials import redacted_error
from ropeway.conf.flags import answer_query, parse_flags
from ropeway.conf.overrides import with_text_quoted
from ropeway.conf.sweeping import asks_for_a_sweep
from ropeway.errors import Interrupted, RopewayError, RunFailed
from ropeway.interpreter import collect_garbage_rarely
from ropeway.pipelines.cli.subcommands import run_subcommand
from ropeway.pipelines.cli.usage import usage
from ropeway.pipelines.interrupts import handle_signals
from ropeway.pipelines.terminal import printable
from ropeway.pipelines.tracking.watch import watching
from ropeway.tracebacks import in_users_code


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command line, and returns its exit code."""
    prepare_process()
    try:
        with users_errors_explained(), watching():
            _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except (RopewayError, Interrupted) as error:
        label = "Error: " if isinstance(error, RopewayError) else "\n"
        print(label + message_of(error), file=sys.stderr)
        if "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
            sys.stdout.flush()
            os._exit(error.exit_code)  # or JAX would wait at exit for hosts that are gone
        return error.exit_code
    except BrokenPipeError:  # as in `ropeway runs | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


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


def _dispatch(arguments: list[str]) -> None:
    if arguments and "=" not in arguments[0] and not arguments[0].startswith(("-", "~")):
        run_subcommand(arguments[0], arguments[1:])
        return
    flags = parse_flags(arguments)
    typed = flags.overrides
    flags.overrides = [with_text_quoted(line, sweeping=flags.multirun) for line in typed]
    composer = Composer(flags.config_name, flags.config_path, flags.config_dir)
    if flags.help:
        print(usage(composer))
    elif not answer_query(flags, composer):
        from ropeway.pipelines.cli import launch, running

        if flags.multirun or asks_for_a_sweep(composer, flags.overrides):
            command = launch.sweep(composer, [with_text_quoted(x, sweeping=True) for x in typed])
        else:
            command = launch.single(composer, flags.overrides)
        running.execute(command)
