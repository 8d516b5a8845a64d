"""How the cores, accelerators and memory of one machine are divided among workers."""

import psutil
import pytest

from ropeway.devices.memory import usable_memory
from ropeway.errors import UserError
from ropeway.pipelines.scheduling.workers import local
from ropeway.pipelines.scheduling.workers.placement import Placement


@pytest.fixture
def launcher(monkeypatch):
    monkeypatch.setattr(local, "usable_cores", lambda: 16)
    monkeypatch.setattr(local, "usable_memory", lambda: 64 * 2**30)
    return local.LocalLauncher()


@pytest.mark.parametrize(
    ("asked", "trials", "replicas", "expected"),
    [(None, 99, 1, (16, 1)), (None, 4, 1, (4, 4)), (None, 99, 4, (4, 4)), (1, 99, 1, (1, None))],
)
def test_workers_share_out_the_cores(launcher, asked, trials, replicas, expected):
    allotment = launcher.allot(asked, trials, [Placement("cpu", replicas, None, None, False)], None)
    assert (allotment.workers, allotment.threads) == expected


def test_each_worker_gets_its_own_of_the_cards_that_the_job_was_given(launcher, monkeypatch):
    monkeypatch.setenv("CARDS", "2,3,5,6,7")
    pairs = [Placement("gpu", 2, 5, "CARDS", False)]
    assert launcher.allot(None, 99, pairs, None).workers == 2
    assert launcher.environments == [{"CARDS": "2,3"}, {"CARDS": "5,6"}]
    with pytest.raises(UserError, match="the accelerators suffice for 2"):
        launcher.allot(3, 99, pairs, None)


def test_the_default_workers_fit_the_memory(launcher):
    large = [Placement("cpu", 1, None, None, False, memory=20 * 2**30)]
    allotment = launcher.allot(None, 99, large, None)
    assert (allotment.workers, allotment.threads, "21.0 GiB" in allotment.note) == (3, 5, True)
    assert launcher.allot(8, 99, large, None).workers == 8


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/task", {"job/memory.max": "3000000", "job/task/memory.max": "max"}),
        ("0::/", {"memory.max": "3000000"}),
        ("5:cpu:/x\n4:memory:/docker/1", {"memory/memory.limit_in_bytes": "3000000"}),
    ],
)
def test_a_containers_limit_counts_as_the_memory(membership, files, tmp_path):
    assert usable_memory(tmp_path) == psutil.virtual_memory().total
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_memory(tmp_path) == 3_000_000
