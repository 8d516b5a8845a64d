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
from typing import Any

from ropeway.conf.schema import TrackingConfig
from ropeway.errors import UserError, missing_extra
from ropeway.interpreter import environment
from ropeway.pipelines.files import make_shared_folder
from ropeway.pipelines.interrupts import handle_signals
from ropeway.pipelines.processes import in_thread
from ropeway.pipelines.scheduling.workers import remote
from ropeway.pipelines.scheduling.workers.launcher import Allotment, Result
from ropeway.pipelines.scheduling.workers.placement import Placement
from ropeway.ranges import Count, Natural

_KEY_VARIABLE = "ROPEWAY_CALL_KEY"  # it travels in the job's environment, and in no file of ours
_WORKERS = 16  # unless told
_POLL_SECONDS, _POLLS_FOR_EACH_SQUEUE = 0.5, 20
_WARNING_SECONDS = 90  # before the time limit, for the trial to save a checkpoint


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
        chosen = ["--partition", partition] if partition else []
        if not (nodes := (_slurm("sinfo", "--noheader", "--format=%n", *chosen) or "").split()):
            raise UserError(f"sinfo lists no nodes for launcher.partition={partition}. Check it.")
        remote.require_reachable_store(tracking, nodes)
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
            srun_args=["--export=ALL"],  # all of the job's own, however few sbatch passed on
            # The leader submits a pre-empted trial anew, as the continuation of its run.
            additional_parameters={"no-requeue": True} | options,
        )
        self._calls: dict[Future[Any], str] = {}

    def allot(
        self,
        workers: int | None,
        trials: int,
        placements: Collection[Placement],
        threads: int | None,
    ) -> Allotment:
        return Allotment(min(workers or _WORKERS, trials), self._cpus)

    def submit(
        self, settings: str, function: Callable[..., Result], *arguments: Any
    ) -> Future[Result]:
        # Without the variables of a job that the leader may be in, but with the user's own.
        kept = {k: x for k, x in os.environ.items() if k.startswith(("SLURM_CONF", "SBATCH_"))}
        if (export := kept.get("SBATCH_EXPORT", "ALL")) != "ALL":
            kept["SBATCH_EXPORT"] = f"{export},{_KEY_VARIABLE}".removeprefix("NONE,")
        surroundings = self._surroundings.for_call(*arguments)
        sealed = _seal(self._key, (surroundings, function, arguments))
        try:
            with self._submitit.helpers.clean_env(), environment(kept | {_KEY_VARIABLE: self._key}):
                job = self._executor.submit(_serve, sealed)
        except self._submitit.core.utils.FailedJobError as error:
            cause = " ".join(str(error).split())
            raise UserError(
                f"Slurm refuses the job: {cause} Check the launcher's settings."
            ) from error
        call = in_thread(lambda: _result(job, self._key))
        self._calls = {x: own for x, own in self._calls.items() if not x.done()}
        self._calls[call] = job.job_id
        return call

    def close(self) -> None:
        if ids := [job for call, job in self._calls.items() if not call.done()]:
            _slurm("scancel", *ids)
        wait(self._calls)


def _serve(sealed: bytes) -> bytes:
    key = os.environ.pop(_KEY_VARIABLE)

    def carry_out() -> Any:
        handle_signals()
        signal.signal(signal.SIGUSR2, lambda *_: signal.raise_signal(signal.SIGTERM))  # the warning
        surroundings, function, arguments = _unseal(key, sealed)
        surroundings.enter()
        return function(*arguments)

    return _seal(key, remote.outcome(carry_out))


def _seal(key: str, value: Any) -> bytes:
    """Calls and answers pass through files, and may hold credentials."""
    from cryptography.fernet import Fernet

    return Fernet(key).encrypt(pickle.dumps(value))


def _unseal(key: str, sealed: bytes) -> Any:
    from cryptography.fernet import Fernet

    return pickle.loads(Fernet(key).decrypt(sealed))


def _result(job: Any, key: str) -> Any:
    """By squeue. submitit's own way needs Slurm's accounting, which not every cluster has."""
    is_queued = True
    while True:
        for _ in range(_POLLS_FOR_EACH_SQUEUE):
            # By listing the folder, as a network file system remembers that a file was absent.
            if job.paths.result_pickle in job.paths.folder.iterdir():
                try:
                    answer = job.result()
                except RuntimeError as error:  # the node could not even start the call
                    raise BrokenExecutor(f"See {job.paths.stdout}") from error
                return remote.unwrapped(_unseal(key, answer))
            time.sleep(_POLL_SECONDS)
        if not is_queued:
            raise BrokenExecutor(f"Slurm job {job.job_id} left no result. See {job.paths.stdout}")
        listed = _slurm("squeue", "--noheader", "--me", "--all", "--format=%i")
        is_queued = listed is None or job.job_id in listed.split()


def _slurm(*command: str) -> str | None:
    """None if the controller did not answer."""
    done = subprocess.run(command, capture_output=True, text=True)
    return None if done.returncode else done.stdout
