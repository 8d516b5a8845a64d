"""`launcher=slurm`: each call is a Slurm job, submitted through submitit."""

import logging
import os
import pickle
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Collection
from concurrent.futures import BrokenExecutor, Future, wait
from typing import TYPE_CHECKING, Any

from ropeway.conf.schema import TrackingConfig
from ropeway.errors import UserError, missing_extra
from ropeway.interpreter import environment
from ropeway.pipelines.scheduling.workers import remote
from ropeway.pipelines.scheduling.workers.launcher import Allotment, Result
from ropeway.pipelines.scheduling.workers.placement import Placement
from ropeway.pipelines.system.files import make_shared_folder
from ropeway.pipelines.system.interrupts import handle_signals
from ropeway.pipelines.system.processes import in_thread
from ropeway.ranges import Count, Natural

if TYPE_CHECKING:
    import submitit

_KEY_VARIABLE = "ROPEWAY_CALL_KEY"  # passed in the Slurm job's environment, never in our files
_DEFAULT_WORKERS = 16
_POLL_SECONDS, _POLLS_FOR_EACH_SQUEUE = 0.5, 20
_WARNING_SECONDS = 90  # before the time limit, for the job to save a checkpoint


class SlurmLauncher:
    """A `Launcher` that submits each call as a Slurm job of its own."""

    def __init__(
        self,
        partition: str | None,
        minutes: Count,
        cpus: Count,
        gpus: Natural,
        npus: Natural,
        memory: str | None,
        options: dict[str, Any],
        tracking: TrackingConfig,
    ) -> None:
        try:
            import submitit
            from cryptography.fernet import Fernet
        except ImportError as error:
            raise missing_extra("launcher=slurm", "slurm") from error
        if not shutil.which("sbatch"):
            raise UserError("launcher=slurm finds no sbatch. Run the command on a login node.")
        partition_flags = ["--partition", partition] if partition else []
        machines = (_slurm("sinfo", "--noheader", "--format=%n", *partition_flags) or "").split()
        if not machines:
            raise UserError(f"sinfo lists no nodes for launcher.partition={partition}. Check it.")
        remote.require_reachable_store(tracking, machines)
        logging.getLogger("submitit").setLevel(logging.ERROR)
        self._surroundings, self._cpus = remote.Surroundings.here(tracking), cpus
        self._submitit = submitit
        self._key = Fernet.generate_key().decode()
        make_shared_folder(tracking.dir / "slurm", tracking.dir)
        self._executor = submitit.SlurmExecutor(tracking.dir / "slurm" / "%j")
        self._executor.update_parameters(
            job_name="ropeway",
            partition=partition,
            time=minutes,
            cpus_per_task=cpus,
            gres=",".join(f"{kind}:{x}" for kind, x in (("gpu", gpus), ("npu", npus)) if x) or None,
            mem=memory,
            signal_delay_s=min(_WARNING_SECONDS, 15 * minutes),
            stderr_to_stdout=True,
            # srun passes on all of the Slurm job's variables, even if sbatch exported only a few.
            srun_args=["--export=ALL"],
            # The leader itself submits a pre-empted job again, and resumes its run.
            additional_parameters={"no-requeue": True} | options,
        )
        self._calls: dict[Future[Any], str] = {}

    def allot(
        self,
        workers: int | None,
        jobs: int,
        placements: Collection[Placement],
        threads: int | None,
    ) -> Allotment:
        return Allotment(min(workers or _DEFAULT_WORKERS, jobs), self._cpus)

    def submit(
        self, settings: str, function: Callable[..., Result], *arguments: object
    ) -> Future[Result]:
        # The leader may itself run in a Slurm job, so `clean_env` drops all of Slurm's variables.
        # Those that the user has set are put back.
        variables = {k: x for k, x in os.environ.items() if k.startswith(("SLURM_CONF", "SBATCH_"))}
        if (export := variables.get("SBATCH_EXPORT", "ALL")) != "ALL":
            variables["SBATCH_EXPORT"] = f"{export},{_KEY_VARIABLE}".removeprefix("NONE,")
        surroundings = self._surroundings.for_call()
        sealed = _seal(self._key, (surroundings, function, arguments))
        try:
            with (
                self._submitit.helpers.clean_env(),
                environment(variables | {_KEY_VARIABLE: self._key}),
            ):
                slurm_job = self._executor.submit(_serve, sealed)
        except self._submitit.core.utils.FailedJobError as error:
            cause = " ".join(str(error).split())
            raise UserError(
                f"Slurm refuses the job: {cause} Check the launcher's settings."
            ) from error
        call = in_thread(lambda: _wait_for_result(slurm_job, self._key))
        self._calls = {x: job_id for x, job_id in self._calls.items() if not x.done()}
        self._calls[call] = slurm_job.job_id
        return call

    def close(self) -> None:
        if ids := [job_id for call, job_id in self._calls.items() if not call.done()]:
            _slurm("scancel", *ids)
        wait(self._calls)


def _serve(sealed: bytes) -> bytes:
    """Runs an encrypted call inside the Slurm job, and returns its encrypted outcome."""
    key = os.environ.pop(_KEY_VARIABLE)

    def carry_out() -> object:
        handle_signals()
        # Slurm sends SIGUSR2 shortly before the time limit.
        signal.signal(signal.SIGUSR2, lambda *_: signal.raise_signal(signal.SIGTERM))
        surroundings, function, arguments = _unseal(key, sealed)
        surroundings.enter()
        return function(*arguments)

    return _seal(key, remote.Outcome.of(carry_out))


def _seal(key: str, value: object) -> bytes:
    """Pickles and encrypts a value. Calls and results go through files, and may hold secrets."""
    from cryptography.fernet import Fernet

    return Fernet(key).encrypt(pickle.dumps(value))


def _unseal(key: str, sealed: bytes) -> Any:
    from cryptography.fernet import Fernet

    return pickle.loads(Fernet(key).decrypt(sealed))


def _wait_for_result(slurm_job: "submitit.Job[bytes]", key: str) -> Any:
    """Polls for a Slurm job's result, and asks squeue whether one can still come.

    submitit's own polling needs Slurm's accounting, which not every cluster has.
    """
    is_queued = True
    while True:
        for _ in range(_POLLS_FOR_EACH_SQUEUE):
            # The folder is listed, because a network file system caches that a file is absent.
            if slurm_job.paths.result_pickle in slurm_job.paths.folder.iterdir():
                try:
                    answer = slurm_job.result()
                except RuntimeError as error:  # the machine could not even start the call
                    raise BrokenExecutor(f"See {slurm_job.paths.stdout}") from error
                return _unseal(key, answer).unwrapped()
            time.sleep(_POLL_SECONDS)
        if not is_queued:
            raise BrokenExecutor(
                f"Slurm job {slurm_job.job_id} left no result. See {slurm_job.paths.stdout}"
            )
        listed = _slurm("squeue", "--noheader", "--me", "--all", "--format=%i")
        is_queued = listed is None or slurm_job.job_id in listed.split()


def _slurm(*command: str) -> str | None:
    """Runs a Slurm command, and returns its output, or None if the command failed."""
    done = subprocess.run(command, capture_output=True, text=True)
    return None if done.returncode else done.stdout
