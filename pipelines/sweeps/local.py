"""Worker processes on this machine."""

from concurrent.futures import Future

from ropeway.pipelines.processes import Worker
from ropeway.pipelines.sweeps.trial import Outcome, Trial, run_trial


class LocalLauncher:
    """One worker, which keeps its imports from trial to trial while their devices agree."""

    def __init__(self) -> None:
        self._worker: Worker | None = None
        self._settings = ""

    def submit(self, trial: Trial) -> Future[Outcome]:
        if (
            self._worker is None
            or self._worker.has_crashed
            or self._settings != trial.process_settings
        ):
            self.close()
            self._worker, self._settings = Worker(), trial.process_settings
        return self._worker.submit(run_trial, trial)

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()
