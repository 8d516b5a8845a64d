"""The `clean` command, which lists what can be deleted and, with `--yes`, deletes it."""

from collections import Counter
from collections.abc import Sequence
from typing import get_args

from ropeway.conf.composer import Composer
from ropeway.devices.memory import bytes_text
from ropeway.errors import RunFailed
from ropeway.pipelines.launch.running import store_command
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.surplus import Kind, Surplus, Survey, freed_bytes

_HEADINGS = {"folders": "Run folders", "checkpoints": "Old checkpoints", "caches": "Caches"}
_SHOWN = 10


def main(composer: Composer, overrides: Sequence[str], only: list[Kind] | None, yes: bool) -> None:
    """Runs `clean`: lists the run folders, checkpoints and caches that can go, or deletes them."""
    store = Store(composer.tracking(overrides))
    survey, kinds = Survey(store), [kind for kind in get_args(Kind) if not only or kind in only]
    found = [each for kind in kinds for each in getattr(survey, kind)()]
    deletable = [each for each in found if not each.kept_because]
    for kind in kinds:
        of_kind = [each for each in deletable if each.kind == kind]
        kept = Counter(x.kept_because for x in found if x.kind == kind and x.kept_because)
        staying = f"; kept: {', '.join(f'{n:,} {why}' for why, n in kept.items())}" if kept else ""
        terminal.say(f"{_HEADINGS[kind]}: {len(of_kind):,} can go{staying}")
        for each in of_kind[:_SHOWN]:
            terminal.say(f"  {bytes_text(freed_bytes([each])):>10}  {each.name}")
        if len(of_kind) > _SHOWN:
            terminal.say(f"  and {len(of_kind) - _SHOWN:,} more")
    terminal.say()
    if yes:
        _delete(deletable)
        if "folders" in kinds:
            survey.separate_folders()
    elif deletable:
        size = bytes_text(freed_bytes(deletable))
        chosen = "".join(f" --only {kind}" for kind in only or ())
        command = store_command(f"clean --yes{chosen}", store.tracking, with_experiment=True)
        terminal.say(f"That would free {size}. Nothing was deleted. To delete it: {command}")
    if not deletable:
        terminal.say("There is nothing to delete.")


def _delete(surplus: Sequence[Surplus]) -> None:
    """Deletes all that can be deleted, and then raises if anything could not."""
    size, failures = bytes_text(freed_bytes(surplus)), []
    for each in surplus:
        try:
            each.delete()
        except OSError as error:
            failures.append(f"Cannot delete {error.filename}: {error.strerror}.")
        except RunFailed as error:
            failures.append(str(error))
    if failures:
        done = len(surplus) - len(failures)
        raise RunFailed(f"{failures[0]} Deleted {done:,} of the {len(surplus):,} that can go.")
    if surplus:
        terminal.say(f"Freed {size}.")
