"""Hydra's flags, and the ones among them that only print something."""

import argparse
import importlib.metadata
from collections.abc import Sequence

from hydra._internal.hydra import Hydra
from hydra._internal.utils import get_args_parser
from omegaconf import Container, OmegaConf

from ropeway.conf.composer import Composer
from ropeway.conf.mistakes import hydra_mistakes
from ropeway.conf.overrides import is_sweep
from ropeway.errors import UserError, suggest


def parse_flags(arguments: Sequence[str]) -> argparse.Namespace:
    """Parses the command line with Hydra's parser, and refuses unknown flags."""
    parser = argparse.ArgumentParser(
        add_help=False, parents=[get_args_parser()], conflict_handler="resolve"
    )
    parser.add_argument("--version", action="store_true")  # in the place of Hydra's own
    flags, unknown = parser.parse_known_intermixed_args(arguments)
    if unknown:
        raise UserError(f"{unknown[0]} is not a flag. Settings are written KEY=VALUE; see --help.")
    if flags.experimental_rerun:
        raise UserError("--experimental-rerun would unpickle a config. Pass the overrides instead.")
    return flags


def answer_query(flags: argparse.Namespace, composer: Composer) -> bool:
    """Prints what --version, --cfg, --info, --hydra-help or --shell-completion asks for.

    Returns whether one of them was given.
    """
    hydra = Hydra("ropeway", composer.loader)
    with hydra_mistakes():
        if flags.version:
            print(f"Ropeway {importlib.metadata.version('ropeway')}")
        elif flags.cfg == "job":
            print(_config_text(flags, composer), end="")
        elif flags.cfg:
            hydra.show_cfg(composer.name, flags.overrides, flags.cfg, flags.package, flags.resolve)
        elif flags.info:
            hydra.show_info(flags.info, composer.name, flags.overrides)
        elif flags.hydra_help:
            hydra.hydra_help(composer.name, get_args_parser(), flags)
        elif flags.shell_completion:
            hydra.shell_completion(composer.name, flags.overrides)
        else:
            return False
    return True


def _config_text(flags: argparse.Namespace, composer: Composer) -> str:
    if flags.multirun and any(map(is_sweep, flags.overrides)):
        raise UserError(
            "--cfg prints one config. To see a sweep's trials, add pipeline.dry_run=true."
        )
    node = tree = composer.tree(flags.overrides)[0]
    composer.warn()
    if (package := flags.package) not in (None, "_global_"):
        node = OmegaConf.select(tree, package, default=...)
        if node is ...:
            raise UserError(f"--package {package} is unknown. {suggest(package, map(str, tree))}")
    if isinstance(node, Container):
        return OmegaConf.to_yaml(node, resolve=flags.resolve)
    return f"{node}\n"
