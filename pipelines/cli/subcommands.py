"""The commands other than running a pipeline. Each is a module with a `main`."""

import argparse
import importlib
import itertools
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from ropeway.conf.composer import Composer
from ropeway.conf.overrides import with_text_quoted
from ropeway.errors import UserError, suggest
from ropeway.pipelines.reports.terminal import command


@dataclass(frozen=True)
class Subcommand:
    """A subcommand's line of help and its arguments."""

    summary: str
    arguments: dict[str, dict[str, Any]] = field(default_factory=dict)  # as for argparse


_RUN: dict[str, dict[str, Any]] = {
    "run": {"metavar": "RUN", "help": "an id, a prefix of one, a name, latest or best"}
}
SUBCOMMANDS = {
    "init": Subcommand(
        "Write a small project that trains at once. It overwrites nothing.",
        {"folder": {"type": Path, "nargs": "?", "default": Path(), "metavar": "FOLDER"}},
    ),
    "devices": Subcommand(
        "List every back end: whether it is usable here, and if not, why.",
        {
            "--check": {
                "action": "store_true",
                "help": "test and time each one on all its cards, and write a report",
            },
            "--models": {
                "metavar": "A,B",
                "help": "the models that --check trains; the default is all on a card or a named "
                "device, and none on the others",
            },
            "--report": {
                "type": Path,
                "default": Path("device-report.md"),
                "metavar": "FILE",
                "help": "where --check writes; the default is device-report.md",
            },
        },
    ),
    "runs": Subcommand(
        "List the newest runs, or those that have some settings or scores.",
        {
            "--limit": {"type": int, "default": 20, "help": "how many"},
            "--filter": {
                "action": "append",
                "default": [],
                "dest": "filters",
                "metavar": "CONDITION",
                "help": "such as 'test/accuracy > 0.9', 'status = failed' or 'tags.team = vision'",
            },
            "--sort": {"metavar": "NAME", "help": "by a metric, the best first, or by a setting"},
            "--reverse": {"action": "store_true", "help": "turn the order around"},
        },
    ),
    "show": Subcommand("Show a run's own settings, scores, artifacts and command.", _RUN),
    "compare": Subcommand(
        "Compare a sweep's trials (the latest, unless told) or any runs, over their seeds.",
        {
            "runs": {"metavar": "RUN", "nargs": "*", "help": "sweeps or runs"},
            "--metric": {"help": "the default is train.monitor's best on validation data"},
            "--best": {"choices": ("min", "max"), "help": "where the task does not say which is"},
            "--baseline": {"metavar": "RUN", "help": "test against this run's row, not the best"},
            "--alpha": {"type": float, "default": 0.05, "help": "the level of the tests"},
            "--output": {"type": Path, "metavar": "FOLDER", "help": "for the tables and the plot"},
        },
    ),
    "ui": Subcommand(
        "Open MLflow's UI on the store, at 127.0.0.1.",
        {"--port": {"type": int, "help": "the default is MLflow's"}},
    ),
    "resume": Subcommand("Continue a stopped run, on any device, or train it for longer.", _RUN),
    "refit": Subcommand("Train a run's model again on all rows, for as long as it took.", _RUN),
    "reproduce": Subcommand(
        "Run a stored config again, and compare the weights.",
        _RUN
        | {"--tolerance": {"type": float, "default": 1e-4, "help": "of a weight's difference"}},
    ),
    "sync": Subcommand("Deliver the records that still wait on disk."),
    "clean": Subcommand(
        "List the delivered run folders, old checkpoints and caches that can be deleted.",
        {
            "--only": {"action": "append", "choices": ("folders", "checkpoints", "caches")},
            "--yes": {"action": "store_true", "help": "delete them"},
        },
    ),
}


class _Parser(argparse.ArgumentParser):
    """An argument parser whose errors are reported like any other mistake of the user."""

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def run_subcommand(name: str, arguments: list[str]) -> None:
    """Parses a subcommand's arguments and overrides, and calls the `main` of its module."""
    if name not in SUBCOMMANDS:
        raise UserError(
            f"{name} is not a command. {suggest(name, SUBCOMMANDS)} Settings are written KEY=VALUE."
        )
    parser = _Parser(
        prog=f"{command()} {name}",
        description=SUBCOMMANDS[name].summary,
        epilog="Overrides such as tracking.uri=... and tracking.experiment=... apply too.",
    )
    for argument, options in SUBCOMMANDS[name].arguments.items():
        parser.add_argument(argument, **options)
    parser.add_argument("--config-dir", "-cd", help="a folder with more options")
    overrides: list[str] = []
    others: list[str] = []
    for before, word in itertools.pairwise(["", *arguments]):
        is_override = before != "--filter" and re.match(r"~[a-z_][\w.]*$|[^-][^=]*=", word)
        (overrides if is_override else others).append(word)
    values = vars(parser.parse_intermixed_args(others))
    importlib.import_module(f"{__package__}.{name}").main(
        Composer(extra_folder=values.pop("config_dir")),
        [with_text_quoted(line, sweeping=False) for line in overrides],
        **values,
    )
