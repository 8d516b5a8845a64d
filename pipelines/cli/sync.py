"""The `sync` command, which delivers pending journals."""

from collections.abc import Sequence

from ropeway.conf.composer import Composer
from ropeway.errors import RunFailed
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.store import Store


def main(composer: Composer, overrides: Sequence[str]) -> None:
    """Runs `sync`: delivers the records that still wait on disk to the store."""
    tracking = composer.tracking(overrides)
    store = Store(tracking, is_patient=True)
    waiting = Journal.pending_for(tracking)
    problems = store.bring_up_to_date()
    if left := [j for j in Journal.pending_for(tracking) if not j.is_alive()]:
        raise RunFailed(f"{len(left)} runs still wait for {store.name}: {'; '.join(problems)}")
    for problem in problems:
        terminal.warn(problem)
    terminal.say(f"Runs brought up to date in {store.name}: {len(waiting)}.")
    others = [j for j in Journal.pending(tracking.dir) if not j.is_for(tracking.uri)]
    for other in {(journal.first_record() or {}).get("store") for journal in others}:
        terminal.warn(f"Other runs wait for {other}. Add tracking.uri={other} to deliver them.")
