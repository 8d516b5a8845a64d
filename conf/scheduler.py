"""Whether this process is part of a scheduled job, whose allocation a fallback would waste."""

import os

_SCHEDULERS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "JOB_ID")
_ASCEND_JOBS = (
    "RANK_ID",
    "RANK_SIZE",
    "RANK_TABLE_FILE",
    "ASCEND_DEVICE_ID",
    "DEVICE_ID",
    "ASCEND_RT_VISIBLE_DEVICES",
)
JOB_VARIABLES = _SCHEDULERS + _ASCEND_JOBS


def job_variable() -> str | None:
    """The first environment variable which shows that this is a scheduled job."""
    return next((name for name in JOB_VARIABLES if os.environ.get(name)), None)


def is_follower() -> bool:
    """Whether a launcher started this process as a rank other than the first."""
    return (
        os.environ.get("RANK_ID", "0") not in ("", "0") or os.environ.get("MS_ROLE") == "MS_SCHED"
    )


def slurm_job() -> str | None:
    """What stays the same when Slurm requeues a job."""
    job = os.environ.get("SLURM_JOB_ID")
    return job and f"{os.environ.get('SLURM_CLUSTER_NAME', '')}:{job}"


def slurm_restarts() -> int:
    count = os.environ.get("SLURM_RESTART_COUNT", "")
    return int(count) if count.isdecimal() else 0
