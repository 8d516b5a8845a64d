"""The text of --help."""

from ropeway.conf.composer import Composer
from ropeway.conf.mistakes import hydra_mistakes
from ropeway.pipelines.cli.subcommands import SUBCOMMANDS
from ropeway.pipelines.terminal import command


def usage(composer: Composer) -> str:
    with hydra_mistakes():
        _, defaults = composer.tree([])
    groups = []
    for group, options in composer.groups.items():
        options = sorted(options, key=lambda option: option != defaults.get(group))
        groups.append(f"  {group:<11} {'(none), ' * (group not in defaults)}{', '.join(options)}")
    subcommands = [f"  {name:<11} {entry.summary}" for name, entry in SUBCOMMANDS.items()]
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
