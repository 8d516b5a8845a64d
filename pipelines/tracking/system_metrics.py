"""Logging the machine's load, with the monitors and metric names of MLflow's system metrics."""

import itertools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from ropeway.pipelines.tracking.client import import_mlflow
from ropeway.pipelines.tracking.run import Run

if TYPE_CHECKING:
    from mlflow.system_metrics.metrics.base_metrics_monitor import BaseMetricsMonitor

_PREFIX = "system/"
_INTERVAL_VARIABLE = "MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL"


@contextmanager
def logging_system_metrics(run: Run) -> Iterator[None]:
    """Logs a sample every ten seconds during the block, and one at its end."""
    monitors, seconds = _monitors(), float(os.environ.get(_INTERVAL_VARIABLE, 10))
    earlier = run.history().get(f"{_PREFIX}cpu_utilization_percentage", {})

    def sample_until_ended() -> None:
        for step in itertools.count(max(earlier, default=-1) + 1):
            is_last = ended.wait(seconds)
            for monitor in monitors:
                monitor.collect_metrics()
                values = monitor.aggregate_metrics()
                monitor.clear_metrics()
                with suppress(OSError):  # a full disk is for the run itself to report
                    run.metrics({_PREFIX + name: x for name, x in values.items()}, step)
            if is_last:
                return

    ended, thread = threading.Event(), threading.Thread(target=sample_until_ended, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _monitors() -> list["BaseMetricsMonitor"]:
    import_mlflow()
    from mlflow.system_metrics.metrics import (
        cpu_monitor,
        disk_monitor,
        gpu_monitor,
        network_monitor,
    )

    monitors: list[BaseMetricsMonitor] = [
        cpu_monitor.CPUMonitor(),
        disk_monitor.DiskMonitor(),
        network_monitor.NetworkMonitor(),
    ]
    with suppress(ImportError, RuntimeError):  # without nvidia-ml-py, or without a card
        monitors.append(gpu_monitor.GPUMonitor())
    return monitors
