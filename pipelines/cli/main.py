"""The entry point."""

import io
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ropeway.allocator import use_one_heap
from ropeway.conf.composer import Composer
from ropeway.conf.credentials import redacted
from ropeway.conf.flags import answer_query, parse_flags
from ropeway.conf.overrides import with_text_quoted
from ropeway.errors import Interrupted, RopewayError, UserError
from ropeway.interpreter import collect_garbage_rarely
from ropeway.pipelines.cli.subcommands import run_subcommand
from ropeway.pipelines.cli.usage import usage
from ropeway.pipelines.interrupts import handle_signals
from ropeway.pipelines.terminal import printable


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command line, and returns its exit code."""
    _prepare()
    try:
        _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except (RopewayError, Interrupted) as error:
        label = "Error: " if isinstance(error, RopewayError) else "\n"
        print(label + _message(error), file=sys.stderr)
        if "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
            sys.stdout.flush()
            os._exit(error.exit_code)  # or JAX would wait at exit for hosts that are gone
        return error.exit_code
    except BrokenPipeError:  # as in `ropeway runs | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def serve_call(answer_file: str, *overrides: str) -> None:
    """Runs one pipeline for `ropeway.run`, and writes the result or error to a JSON file."""
    from ropeway.pipelines.cli import launch

    _prepare()
    try:
        spec = launch.single(Composer(), [with_text_quoted(x, sweeping=False) for x in overrides])
        if spec is None:
            raise UserError(
                "There is no result: this is a dry run, or finished before Slurm requeued the job."
            )
    except (RopewayError, Interrupted) as error:
        answer: dict[str, object] = {"error": _message(error), "exit_code": error.exit_code}
    else:
        journal = spec.journal
        answer = {
            "run_id": journal.receipt().get("run_id", journal.id),
            "name": spec.name,
            "history": {name: list(points.items()) for name, points in journal.history().items()},
            "tags": journal.tags(),
            "artifacts": str(journal.artifacts),
        }
    Path(answer_file).write_text(json.dumps(answer))


def _prepare() -> None:
    handle_signals()
    collect_garbage_rarely()
    use_one_heap()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name must not fail a run in an ASCII locale
        sys.stdout.reconfigure(errors="replace")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # XLA's native logging
    sys.path.insert(0, str(Path.cwd()))  # so that `_target_` finds the user's modules


def _message(error: BaseException) -> str:
    # JAX adds a note about its traceback, which is not shown.
    notes = [x for x in getattr(error, "__notes__", []) if "JAX_TRACEBACK_FILTERING" not in x]
    return printable(redacted("\n".join([str(error), *notes])))


def _dispatch(arguments: list[str]) -> None:
    if arguments and "=" not in arguments[0] and not arguments[0].startswith(("-", "~")):
        run_subcommand(arguments[0], arguments[1:])
        return
    flags = parse_flags(arguments)
    flags.overrides = [with_text_quoted(line, sweeping=flags.multirun) for line in flags.overrides]
    composer = Composer(flags.config_name, flags.config_path, flags.config_dir)
    if flags.help:
        print(usage(composer))
    elif not answer_query(flags, composer):
        from ropeway.pipelines.cli import launch

        (launch.sweep if flags.multirun else launch.single)(composer, flags.overrides)
