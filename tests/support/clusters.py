"""A team's store and a one-node Slurm cluster, from Debian's packages."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.driving import ended, free_port, listening, needs, wait_for
from tests.support.forking import warm_starts

SLURM_CONF = """
ClusterName=test
SlurmctldHost=here(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
NodeName=here NodeAddr=127.0.0.1 CPUs=2
NodeName=faraway NodeAddr=127.0.0.2 Port=6819 State=DOWN
PartitionName=main Nodes=here Default=YES
PartitionName=elsewhere Nodes=faraway
"""


@contextmanager
def team_store():
    """`mlflow server` on PostgreSQL, as docs/scaling.md starts it. Yields its URL."""
    programs = sorted(Path("/usr/lib/postgresql").glob("*/bin"))
    needs(programs, "Debian's postgresql")
    as_user = {"user": "postgres"} if os.geteuid() == 0 else {}  # it refuses to run as root
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        if as_user:
            shutil.chown(folder, "postgres")
        options = {"cwd": folder, "stdout": subprocess.DEVNULL, **as_user}
        initdb = [
            programs[-1] / "initdb",
            "-D",
            "data",
            "-U",
            "mlflow",
            "-A",
            "trust",
            "-E",
            "UTF8",
            "-N",
        ]
        subprocess.run(initdb, check=True, **options)
        port = str(free_port())
        database = [
            programs[-1] / "postgres",
            "-D",
            "data",
            "-h",
            "127.0.0.1",
            "-p",
            port,
            "-k",
            "",
        ]
        stack.enter_context(ended(subprocess.Popen(database, **options)))
        is_ready = [programs[-1] / "pg_isready", "-q", "-h", "127.0.0.1", "-p", port]
        wait_for(lambda: subprocess.run(is_ready).returncode == 0)

        server = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--workers", "1"]
        server += ["--backend-store-uri", f"postgresql+psycopg2://mlflow@127.0.0.1:{port}/postgres"]
        server += [
            "--artifacts-destination",
            f"{folder}/artifacts",
            "--port",
            str(web := free_port()),
        ]
        quiet = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        with warm_starts():
            process = subprocess.Popen(server, env=quiet, stdout=subprocess.DEVNULL)
        yield stack.enter_context(listening(process, web))[0]


@contextmanager
def slurm():
    """In a network of its own, as Slurm listens on every interface. Yields the way into it."""
    needs(shutil.which("slurmd") and shutil.which("ip"), "Debian's slurmctld, slurmd and iproute2")
    needs(os.geteuid() == 0, "root, to start Slurm")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "slurm.conf").write_text(SLURM_CONF.format(folder=folder))
        # Named, or slurmd fails where it cannot detect one. No other plugin here uses it.
        Path(folder, "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        setting = f"SLURM_CONF={folder}/slurm.conf"
        script = "hostname here; ip link set lo up; ip address add 192.0.2.1/32 dev lo; "
        script += "slurmctld -D & slurmd -D & touch up; wait"
        command = ["unshare", "--net", "--uts", "env", setting, "sh", "-c", script]
        with ended(subprocess.Popen(command, cwd=folder)) as cluster:
            wait_for(Path(folder, "up").exists)
            inside = ["nsenter", f"--target={cluster.pid}", "--net", "--uts", "env", setting]
            wait_for(
                lambda: b"idle" in subprocess.run([*inside, "sinfo"], capture_output=True).stdout
            )
            yield inside


RAY_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
_RAY_HEAD = """
import pathlib, signal, sys, ray
options = {"num_cpus": 1, "include_dashboard": False, "_temp_dir": sys.argv[1]}
cluster = ray.init("local", _node_ip_address="127.0.0.1", **options)
print(cluster.address_info["gcs_address"], flush=True)
signal.pause()
"""


@contextmanager
def ray():
    """A Ray cluster on loopback. Yields its address and the folder of its files."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        command, environment = (
            [sys.executable, "-c", _RAY_HEAD, folder],
            os.environ | RAY_ON_LOOPBACK,
        )
        with ended(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)) as head:
            yield head.stdout.readline().decode().strip(), folder
