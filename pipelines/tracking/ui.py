"""MLflow's web UI on the store, for this machine only."""

import os
import socket
import sys
from typing import NoReturn

from ropeway.conf.uris import sqlite_file
from ropeway.errors import UserError
from ropeway.pipelines.tracking.client import QUIET, artifact_root, connect

HOST, DEFAULT_PORT = "127.0.0.1", 5000


def route(experiment_id: str, run_id: str = "") -> str:
    """Returns the UI's path to a run, or to an experiment's table of runs.

    It selects the pages for model training, as the UI otherwise opens on those for LLM traces.
    """
    path = f"experiments/{experiment_id}/runs/{run_id}".rstrip("/")
    return f"#/{path}?workflowType=machine_learning"


def check_port(port: int) -> None:
    """Raises `UserError` if the UI cannot listen on this port."""
    try:
        socket.create_server((HOST, port)).close()
    except (OSError, OverflowError) as error:
        raise UserError(
            f"Port {port} cannot be used: {error}. Choose another with --port."
        ) from error


def become_server(uri: str, port: int) -> NoReturn:
    """Replaces this process with MLflow's server, so that stopping one stops the other."""
    arguments = ["server", "--host", HOST, "--port", str(port), "--workers", "1"]
    arguments += ["--uvicorn-opts", "--log-level warning"]
    if file := sqlite_file(uri):
        connect(uri)
        arguments += ["--artifacts-destination", str(artifact_root(file))]
    settings = {
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # workers for LLM jobs that we never start
        "PYTHONWARNINGS": "ignore",
    }
    command = [sys.executable, "-P", "-m", "mlflow", *arguments]
    store = {"MLFLOW_BACKEND_STORE_URI": uri}  # not an argument, where `ps` would show a password
    os.execve(sys.executable, command, QUIET | settings | dict(os.environ) | store)
