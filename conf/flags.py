"""Hydra's flags, and the ones among them that only print something."""

import argparse
import importlib.metadata
from collections.abc import Sequence

from omegaconf import Container, OmegaConf

from ropeway.conf.composer import Composer
from ropeway.conf.mistakes import hydra_mistakes
from ropeway.conf.overrides import is_sweep
from ropeway.errors import UserError, suggest

_INFO = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


def _parser() -> argparse.ArgumentParser:
    """Returns a parser of Hydra's flags.

    Hydra's own cannot be built on Python 3.14, which refuses a help text that is not a string.
    """
    parser = argparse.ArgumentParser(add_help=False)
    add = parser.add_argument
    add("overrides", nargs="*", help="KEY=VALUE, with dots for nested keys")
    add("--help", "-h", action="store_true", help="Show Ropeway's help")
    add("--hydra-help", action="store_true", help="Show these flags")
    add("--version", action="store_true", help="Show Ropeway's version")
    add("--cfg", "-c", choices=("job", "hydra", "all"), help="Show a config: job, hydra or all")
    add("--resolve", action="store_true", help="With --cfg, resolve the interpolations")
    add("--package", "-p", help="With --cfg, show only this part")
    add("--info", "-i", nargs="?", const="all", choices=_INFO, help=f"Show {', '.join(_INFO)}")
    add("--run", "-r", action="store_true", help="Run one job, which is the default")
    add("--multirun", "-m", action="store_true", help="Run a sweep")
    add("--config-path", "-cp", help="The folder of the primary config")
    add("--config-name", "-cn", help="The name of the primary config")
    add("--config-dir", "-cd", help="A folder with more options")
    add(
        "--shell-completion",
        "-sc",
        action="store_true",
        help="With install=SHELL or uninstall=SHELL, print a script for bash, zsh or fish",
    )
    add("--experimental-rerun", help="Refused, because it would unpickle a config")
    return parser


def parse_flags(arguments: Sequence[str]) -> argparse.Namespace:
    """Parses the command line as Hydra does, and refuses unknown flags."""
    flags, unknown = _parser().parse_known_intermixed_args(arguments)
    if unknown:
        raise UserError(f"{unknown[0]} is not a flag. Settings are written KEY=VALUE; see --help.")
    if flags.experimental_rerun:
        raise UserError("--experimental-rerun would unpickle a config. Pass the overrides instead.")
    return flags


def answer_query(flags: argparse.Namespace, composer: Composer) -> bool:
    """Prints what --version, --cfg, --info, --hydra-help or --shell-completion asks for.

    Returns whether one of them was given.
    """
    with hydra_mistakes():
        if flags.version:
            print(f"Ropeway {importlib.metadata.version('ropeway')}")
        elif flags.cfg == "job":
            print(_config_text(flags, composer), end="")
        else:
            return composer.loader.answer(flags, _parser())
    return True


def _config_text(flags: argparse.Namespace, composer: Composer) -> str:
    if flags.multirun and any(map(is_sweep, flags.overrides)):
        raise UserError(
            "--cfg prints one config. To see a sweep's trials, add pipeline.dry_run=true."
        )
    node = tree = composer.advised_tree(flags.overrides)[0].settings
    if (package := flags.package) not in (None, "_global_"):
        node = OmegaConf.select(tree, package, default=...)
        if node is ...:
            raise UserError(f"--package {package} is unknown. {suggest(package, map(str, tree))}")
    if isinstance(node, Container):
        return OmegaConf.to_yaml(node, resolve=flags.resolve)
    return f"{node}\n"
