"""The entry point."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ropeway.conf.composer import Composer
from ropeway.conf.credentials import redacted
from ropeway.conf.flags import answer_query, parse_flags
from ropeway.conf.overrides import with_text_quoted
from ropeway.errors import Interrupted, RopewayError
from ropeway.pipelines.cli.subcommands import run_subcommand
from ropeway.pipelines.cli.usage import usage
from ropeway.pipelines.interrupts import handle_signals


def main(arguments: Sequence[str] | None = None) -> int:
    handle_signals()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # XLA's native logging
    sys.path.append(str(Path.cwd()))  # so that `_target_` finds the user's modules
    try:
        _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except (RopewayError, Interrupted) as error:
        label = "Error: " if isinstance(error, RopewayError) else "\n"
        print(
            label + redacted("\n".join([str(error), *getattr(error, "__notes__", [])])),
            file=sys.stderr,
        )
        return error.exit_code
    except BrokenPipeError:  # as in `ropeway runs | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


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
