"""The entry point of the command line, its --help, and its errors as messages and exit codes."""

import os
import shutil
import sys
import textwrap
from collections.abc import Sequence

from ropeway.conf.composer import Composer
from ropeway.conf.flags import answer_query, parse_flags
from ropeway.conf.mistakes import hydra_mistakes
from ropeway.conf.overrides import with_text_quoted
from ropeway.conf.sweeping import asks_for_a_sweep
from ropeway.errors import Interrupted, RopewayError
from ropeway.pipelines.cli.subcommands import SUBCOMMANDS, run_subcommand
from ropeway.pipelines.launch.process import message_of, prepare_process, users_errors_explained
from ropeway.pipelines.reports.terminal import command
from ropeway.pipelines.tracking.provenance.watch import watching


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


def _dispatch(arguments: list[str]) -> None:
    if arguments and "=" not in arguments[0] and not arguments[0].startswith(("-", "~")):
        run_subcommand(arguments[0], arguments[1:])
        return
    flags = parse_flags(arguments)
    typed = flags.overrides
    flags.overrides = [with_text_quoted(line, sweeping=flags.multirun) for line in typed]
    composer = Composer(flags.config_name, flags.config_path, flags.config_dir)
    if flags.help:
        print(_usage(composer))
    elif not answer_query(flags, composer):
        from ropeway.pipelines.launch import commands, running

        if flags.multirun or asks_for_a_sweep(composer, flags.overrides):
            command = commands.sweep(composer, [with_text_quoted(x, sweeping=True) for x in typed])
        else:
            command = commands.single(composer, flags.overrides)
        running.execute(command)


def _usage(composer: Composer) -> str:
    """Returns the text of --help, with every config group and subcommand."""
    with hydra_mistakes():
        _, defaults = composer.tree([])
    groups = []
    for group, options in composer.groups.items():
        options = sorted(options, key=lambda option: option != defaults.get(group))
        groups.append(_entry(group, "(none), " * (group not in defaults) + ", ".join(options)))
    subcommands = [_entry(name, entry.summary) for name, entry in SUBCOMMANDS.items()]
    return "\n".join(
        [
            "Ropeway runs an experiment on any device, and tracks it in MLflow.",
            "",
            f"  {command()} [GROUP=OPTION ...] [KEY=VALUE ...]",
            f"  {command()} -m optimizer.lr=0.003,0.01 seed=0,1",
            f"  {command()} COMMAND [--help]",
            "",
            "Groups, with the default first:",
            *groups,
            "",
            "Commands:",
            *subcommands,
            "",
            "`--cfg job` prints every setting. `--hydra-help` lists Hydra's other flags.",
        ]
    )


def _entry(name: str, text: str) -> str:
    label = f"  {name:<11} "
    width = shutil.get_terminal_size().columns
    return textwrap.fill(text, width, initial_indent=label, subsequent_indent=" " * len(label))
