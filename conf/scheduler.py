"""Reading from the environment whether this process runs in a cluster's scheduled job.

In such a job, falling back to another device would waste the allocation.
"""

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
    """Returns the first environment variable that marks this as a scheduled job, if any."""
    return next((name for name in JOB_VARIABLES if os.environ.get(name)), None)


def is_follower() -> bool:
    """Returns whether a launcher started this process as a rank other than the first."""
    return (
        os.environ.get("RANK_ID", "0") not in ("", "0") or os.environ.get("MS_ROLE") == "MS_SCHED"
    )


def slurm_job() -> str | None:
    """Returns this Slurm job's `CLUSTER:ID`, if any. It stays the same after a requeue."""
    job = os.environ.get("SLURM_JOB_ID")
    return job and f"{os.environ.get('SLURM_CLUSTER_NAME', '')}:{job}"


def slurm_restarts() -> int:
    """Returns how often Slurm has restarted this job, or 0 outside Slurm."""
    count = os.environ.get("SLURM_RESTART_COUNT", "")
    return int(count) if count.isdecimal() else 0
