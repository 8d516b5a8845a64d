"""MLflow's web UI: links to its pages, and serving it on this machine."""

import json
import os
import socket
import sys
from collections.abc import Sequence
from typing import NoReturn
from urllib.parse import quote

from ropeway.conf.uris import is_server, sqlite_file
from ropeway.errors import UserError
from ropeway.pipelines.tracking.client import QUIET, connect
from ropeway.pipelines.tracking.goal import Goal
from ropeway.pipelines.tracking.relocation import artifact_root
from ropeway.pipelines.tracking.stored import StoredRun

HOST, DEFAULT_PORT = "127.0.0.1", 5000
LINKED_RUNS = 50
VIEW_PREFIX = "mlflow.sharedViewState."  # of the experiment's tags that hold saved views
# The rest of a view. Older UIs, such as that of MLflow 3.11, fail where a view leaves these out.
_UNCHANGED: dict[str, object] = {
    "startTime": "ALL",
    "lifecycleFilter": "Active",
    "modelVersionFilter": "All Runs",
    "datasetsFilter": [],
    "runsPinned": [],
    "runsHidden": [],
    "runsExpanded": {},
    "runsVisibilityMap": {},
    "groupsExpanded": {},
    "groupBy": None,
    "autoRefreshEnabled": True,
    "hideEmptyCharts": True,
}


def address(store: str) -> str:
    """Returns the URL that routes are added to: the store's server, or the `ui` command's."""
    return f"{store}/" if is_server(store) else f"http://{HOST}:{DEFAULT_PORT}/"


def route(experiment_id: str, run_id: str = "") -> str:
    """Returns the UI's path to a run, or to an experiment's table of runs.

    It selects the pages for model training, as the UI otherwise opens on those for LLM traces.
    """
    path = f"experiments/{experiment_id}/runs/{run_id}".rstrip("/")
    return f"#/{path}?workflowType=machine_learning"


def comparison_route(runs: Sequence[StoredRun]) -> str:
    """Returns the path to the page that compares runs. No link can choose what that page plots."""
    ids = [run.id for run in runs[:LINKED_RUNS]]
    experiments = sorted({run.experiment_id for run in runs})
    lists = (quote(json.dumps(x, separators=(",", ":"))) for x in (ids, experiments))
    return "#/compare-runs?runs={}&experiments={}".format(*lists)


def view_route(experiment_id: str, key: str) -> str:
    """Returns the path to the view that an experiment's tag `VIEW_PREFIX + key` holds."""
    return f"{route(experiment_id)}&viewStateShareKey={key}"


def view_of(run_ids: Sequence[str], settings: Sequence[str], goal: Goal) -> str:
    """Returns a view that ranks runs beside their settings, and that has a chart of the same.

    A link alone can filter and sort the table of runs. Columns and charts need a saved view.
    """
    monitored = f"best/val/{goal.monitor}"
    metrics = monitored, f"test/{goal.headline}"
    listed = ",".join(f"'{run_id}'" for run_id in run_ids)
    chart = {
        "uuid": "chart",
        "type": "PARALLEL",
        "metricSectionId": "trials",
        "selectedParams": settings,
        "selectedMetrics": [monitored],
    }
    view = {
        "searchFilter": f"attributes.run_id IN ({listed})",
        "orderByKey": f"metrics.`{monitored}`",
        "orderByAsc": goal.direction == "min",
        "selectedColumns": [
            *(f"params.`{key}`" for key in settings),
            *(f"metrics.`{name}`" for name in metrics),
        ],
        "runsHiddenMode": "SHOW_ALL",  # or the charts leave out all but ten
        "compareRunCharts": [chart],
        "compareRunSections": [
            {"uuid": "trials", "name": "Trials", "display": True, "columns": 1},
            *({"uuid": split, "name": split, "display": True} for split in ("val", "train")),
        ],
        "isAccordionReordered": True,  # which keeps these sections above those that MLflow adds
    }
    return json.dumps(_UNCHANGED | view)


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
