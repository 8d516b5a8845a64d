"""A sweep's overrides, from the command line and from the config files together."""

from collections.abc import Iterable, Sequence

from hydra.core.override_parser.types import Glob

from ropeway.conf.composer import Composer, selects
from ropeway.conf.hydra_settings import HydraSettings, swept_in_files
from ropeway.conf.job import Job
from ropeway.conf.overrides import is_sweep, key_of, parse, with_text_quoted
from ropeway.errors import UserError, suggest


def asks_for_a_sweep(composer: Composer, overrides: Sequence[str]) -> bool:
    """Returns whether the command or its files set `hydra.mode=MULTIRUN`."""
    draft = composer.tree(_fixed_selections(composer, overrides))
    return HydraSettings.of(draft.settings).asks_for_a_sweep


def sweep_overrides(composer: Composer, overrides: Sequence[str]) -> list[str]:
    """Returns a sweep's overrides: `hydra.sweeper.params` and then the command's own.

    Each `glob` is replaced by the options that it matches. If a swept key has several overrides,
    the last one wins.
    """
    given = [with_text_quoted(x, sweeping=True) for x in _in_files(composer, overrides)]
    lines = [_without_glob(composer, line) for line in [*given, *overrides]]
    swept = {key_of(line) for line in filter(is_sweep, lines)}
    return [
        line
        for index, line in enumerate(lines)
        if key_of(line) not in swept or key_of(line) not in map(key_of, lines[index + 1 :])
    ]


def refuse_unswept_params(jobs: Iterable[Job]) -> None:
    """Refuses `hydra.sweeper.params` in a file that only some trials of a sweep choose."""
    for job in jobs:
        if keys := job.unswept_keys:
            raise UserError(
                f"hydra.sweeper.params has {keys[0]} in a file that the sweep itself chooses. "
                "Sweep it on the command line, or start a sweep for each such file."
            )


def _in_files(composer: Composer, overrides: Sequence[str]) -> tuple[str, ...]:
    selections = _fixed_selections(composer, overrides)
    own_values = [x for x in overrides if key_of(x).startswith("vars.") and not is_sweep(x)]
    return swept_in_files(composer.tree([*selections, *own_values]).settings)


def _fixed_selections(composer: Composer, overrides: Sequence[str]) -> list[str]:
    return [line for line in overrides if selects(line, composer.groups) and not is_sweep(line)]


def _without_glob(composer: Composer, line: str) -> str:
    override = parse(line)
    if not isinstance(glob := override.value(), Glob):
        return line
    group = override.key_or_group
    if not (options := composer.loader.options(group)):
        raise UserError(f"{line} needs a group, and {group} is none. List the values instead.")
    if not (fitting := glob.filter(options)):
        raise UserError(f"{line} fits no option. {suggest('', options)}")
    return f"{override.get_key_element()}={','.join(fitting)}"
