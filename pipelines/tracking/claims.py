"""Taking and releasing claims on jobs.

A claim is a tag on the command's parent run, and counts only while that command is alive. A command
sets its tag and then looks for rival tags. So if two commands claim a job together, at least one of
them sees the other, withdraws its claim, and tries again later.
"""

from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import StoredRun


class Claims:
    """The claims of one command, whose parent run is written by `journal`."""

    def __init__(self, store: Store, journal: Journal) -> None:
        self._store, self._journal = store, journal

    def take(self, key: str) -> StoredRun | None:
        """Claims a job and returns None, or returns the parent run of the command that has it."""
        if rival := self._rival(key):
            return rival
        with self._store.using("a claim", to_write=True) as client:
            client.set_tag(self._run_id(), _tag(key), self._journal.id)
        if rival := self._rival(key):
            self.release(key)
        return rival

    def release(self, key: str) -> None:
        """Withdraws this command's claim on a job."""
        with self._store.using("a claim", to_write=True) as client:
            client.delete_tag(self._run_id(), _tag(key))

    def _run_id(self) -> str:
        return self._journal.receipt().get("run_id") or self._store.delivered(self._journal).id

    def _rival(self, key: str) -> StoredRun | None:
        for run in self._store.runs(f"tags.`{_tag(key)}` LIKE '%'"):
            # A continued sweep still has the tags of the command that died. And a claim may have
            # been released between the search and the reading of the run's tags.
            is_current = run.tags.get(_tag(key), "") == run.owner
            if is_current and run.owner != self._journal.id and run.is_alive():
                return run
        return None


def _tag(key: str) -> str:
    return f"claim.{key[:32]}"
