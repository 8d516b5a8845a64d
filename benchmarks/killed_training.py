"""Kills training with -9 at seeded random moments, resumes it, and compares with an unbroken run.

The model has dropout and batch norm, and the optimizer a schedule. Each run is killed several
times before it is left to finish. Every third kill waits for a save, and every second one takes
the courier too, as when a machine loses power.
"""

import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
from harness import COMMAND, ropeway

from ropeway.pipelines.tracking.client import connect

KILLS_A_RUN = 5
LONGEST_WAIT = 0.1  # before a kill, as a fraction of the unbroken run's time
EXPERIMENT = (
    "model=mlp model._target_=tests.support.own.Plain ~model.hidden ~model.dropout optimizer=adam "
    "schedule=cosine schedule.warmup_steps=30 train.steps=1500 train.log_every=7 "
    "augment.crop=1 train.ema=0.9 train.checkpoint_every=130 dataset=synthetic "
    "dataset.shape=[8,8,1]"
)


def outcome(folder: Path, name: str) -> tuple[str, str, list[list[tuple[int, float]]]]:
    client = connect(f"sqlite:///{folder / 'mlflow.db'}")
    experiment = client.get_experiment_by_name("ropeway").experiment_id
    (run,) = client.search_runs([experiment], f"attributes.run_name = '{name}'")
    histories = (
        client.get_metric_history(run.info.run_id, key)
        for key in ("train/loss", "val/loss", "test/loss")
    )
    return (
        run.info.status,
        run.data.tags["weights.sha256"],
        [sorted((p.step, p.value) for p in h) for h in histories],
    )


def kill_once(
    folder: Path, arguments: str, delay: float, in_save: bool, courier: bool
) -> str | None:
    """Returns when the kill came, or None if the run had finished."""
    older = set(folder.glob("outputs/2*"))

    def own(pattern: str) -> list[Path]:
        return [
            path for run in set(folder.glob("outputs/2*")) - older for path in run.glob(pattern)
        ]

    def wait_for(condition: Callable[[], object]) -> None:
        while process.poll() is None and not condition():
            time.sleep(0.01)

    def has_recorded(text: str) -> bool:
        return any(text in journal.read_text() for journal in own("journal.jsonl"))

    with subprocess.Popen(
        [*COMMAND, *arguments.split()], cwd=folder, stdout=subprocess.DEVNULL
    ) as process:
        wait_for(lambda: has_recorded("resumable"))
        time.sleep(delay)
        wait_for(lambda: not in_save or own(".checkpoint-*"))
        with suppress(psutil.NoSuchProcess):
            main = psutil.Process(process.pid)
            for victim in [main, *(main.children() if courier else [])]:
                victim.kill()
    if process.returncode > 0:
        sys.exit(f"`{arguments}` failed")
    if has_recorded('"FINISHED"'):
        return None
    return "during a save" if own(".checkpoint-*") else "between saves"


def survives(count: int, chance: random.Random) -> bool:
    """Returns whether every killed run ended as the unbroken one did."""
    kills: list[str] = []
    same = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        seconds = ropeway(folder, f"{EXPERIMENT} tracking.run_name=unbroken").seconds
        while len(kills) < count:
            run = f"broken{len(same)}"
            arguments = f"{EXPERIMENT} tracking.run_name={run}"
            for _ in range(min(KILLS_A_RUN, count - len(kills))):
                moment = kill_once(
                    folder,
                    arguments,
                    chance.uniform(0, LONGEST_WAIT * seconds),
                    len(kills) % 3 == 0,
                    len(kills) % 2 == 1,
                )
                if moment is None:
                    ropeway(folder, "sync")
                    break
                kills.append(moment)
                arguments = f"resume {run}"
            else:
                ropeway(folder, arguments)
            same.append(outcome(folder, run) == outcome(folder, "unbroken"))
            print(
                f"{run}: {'identical' if same[-1] else 'DIFFERENT'}, {len(kills)} kills so far",
                flush=True,
            )
    print(
        f"{len(kills)} kills, {kills.count('during a save')} during a save. {sum(same)} of "
        f"{len(same)} runs ended with the unbroken run's weights and loss history."
    )
    return all(same)
