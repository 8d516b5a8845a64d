"""Kills a swept release, lets the same command finish it, and compares with an unbroken one.

Each kill falls on a new release, at a moment drawn evenly from the time that the unbroken one
took. A third of the kills take the leader alone, a third one worker, and a third every process, as
when a machine loses power. Commands start from the tests' warm process, so that the kills fall in
Ropeway's work and not in imports.
"""

import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
from harness import COMMAND, ROOT

from ropeway.pipelines.tracking.client import connect

RELEASE = (
    "-m pipeline=release model=mlp model.hidden=[32] train.steps=200 train.checkpoint_every=50 "
    "optimizer.lr=0.03,0.0005 pipeline.alias=champion sweep.workers=2 device=cpu"
)
VICTIMS = "the leader", "a worker", "every process"


def start(folder: Path) -> subprocess.Popen[bytes]:
    sys.path.append(str(ROOT))
    from tests.support.forking import warm_starts

    with warm_starts(), (folder / "log").open("ab") as log:
        return subprocess.Popen([*COMMAND, *RELEASE.split()], cwd=folder, stdout=log, stderr=log)


def outcome(folder: Path) -> list[tuple[str, list[str]]]:
    """The weights and aliases of each registered version."""
    client = connect(f"sqlite:///{folder / 'mlflow.db'}")
    versions = [client.get_model_version(x.name, x.version) for x in client.search_model_versions()]
    return [(x.tags.get("weights.sha256"), list(x.aliases)) for x in versions]


def kill(process: subprocess.Popen[bytes], victim: str, chance: random.Random) -> bool:
    """Returns whether there was anything left to kill."""
    family = []
    with suppress(psutil.NoSuchProcess, ProcessLookupError):
        leader = psutil.Process(process.pid)
        children = leader.children(recursive=True)
        # A worker leads a process group. So does the courier, but it also has a session of its own.
        workers = [x for x in children if os.getpgid(x.pid) == x.pid != os.getsid(x.pid)]
        one = chance.sample(workers, min(1, len(workers)))
        family = dict(zip(VICTIMS, ([leader], one, [leader, *children]), strict=True))[victim]
    if process.poll() is not None:
        return False
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    return bool(family)


def survives(kills: int, chance: random.Random) -> bool:
    """Returns whether every killed release ended as the unbroken one did."""
    root, tally = Path(tempfile.mkdtemp()), Counter[str]()
    for name in "warm-up", "unbroken":
        (folder := root / name).mkdir()
        started = time.monotonic()
        if start(folder).wait():
            sys.exit(f"The release failed. See {folder / 'log'}")
    seconds, expected = time.monotonic() - started, outcome(folder)
    assert len(expected) == 1
    while tally.total() < kills:
        folder, victim = Path(tempfile.mkdtemp(dir=root)), VICTIMS[tally.total() % len(VICTIMS)]
        with start(folder) as process:
            time.sleep(moment := chance.uniform(0, seconds))
            if not kill(process, victim, chance):
                continue
        is_same = start(folder).wait() == 0 and outcome(folder) == expected
        tally["same" if is_same else "different"] += 1
        verdict = "identical" if is_same else f"DIFFERENT, see {folder}"
        print(f"{tally.total()}: {victim} after {moment:.1f} s: {verdict}", flush=True)
    print(
        f"{kills} kills in a release of {seconds:.0f} s. After {tally['same']} of them, the same "
        "command ended with the unbroken release's weights, as the one registered version."
    )
    if not tally["different"]:
        shutil.rmtree(root)
    return not tally["different"]
