"""The text of --help."""

import shutil
import textwrap

from ropeway.conf.composer import Composer
from ropeway.conf.mistakes import hydra_mistakes
from ropeway.pipelines.cli.subcommands import SUBCOMMANDS
from ropeway.pipelines.reports.terminal import command


def usage(composer: Composer) -> str:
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
