"""Finding a job's hosts, and their rendezvous."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ropeway.devices.ascend.layout import plan_layout
from ropeway.devices.hosts.finding import Place, find_place
from ropeway.devices.hosts.rendezvous import Hosts
from ropeway.errors import RunFailed, UserError
from tests.support.driving import free_port, job


def place(overrides=""):
    return find_place(job(f"parallel=data {overrides}").config.parallel)


@pytest.mark.parametrize(
    "variables",
    [
        "SLURM_JOB_ID=9 SLURM_STEP_NUM_TASKS=3 SLURM_PROCID=2 "
        "SLURM_STEP_NODELIST=127.0.0.[1-2,7],b",
        "OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_RANK=2 OMPI_MCA_orte_hnp_uri=15.0;tcp://127.0.0.1,10.0.0.1:3",
    ],
    ids=["slurm", "open_mpi"],
)
def test_a_launchers_environment_gives_the_place(variables, monkeypatch):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    found = place()
    assert (found.count, found.index, found.coordinator) == (3, 2, "127.0.0.1")
    assert place("parallel.hosts=1") == Place()


def test_a_rank_table_gives_the_place_and_the_cards(monkeypatch):
    servers = [
        {"server_id": name, "device": [{"device_id": 4 + n, "rank_id": first + n} for n in (0, 1)]}
        for name, first in (("127.0.0.1", 2), ("127.0.0.9", 0))
    ]
    table = {"version": "1.0", "status": "completed", "server_count": 2, "server_list": servers}
    Path("table.json").write_text(json.dumps(table))
    monkeypatch.setenv("RANK_TABLE_FILE", "table.json")
    found = place()
    assert (found.count, found.index, found.coordinator) == (2, 1, "127.0.0.9")
    layout = plan_layout(None, range(8), found)
    assert (layout.size, layout.cards) == (4, {2: 4, 3: 5})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("parallel.hosts=2", "needs parallel.host_index"),
        ("parallel.hosts=2 parallel.host_index=1", "needs parallel.coordinator"),
        ("parallel.hosts=2 parallel.host_index=2 parallel.coordinator=localhost", "Count from 0"),
        (
            "parallel.hosts=2 parallel.host_index=0 parallel.coordinator=localhost "
            "parallel.devices=3",
            "does not divide",
        ),
        ("parallel.coordinator=localhost:99999", "is not HOST:PORT"),
    ],
)
def test_mistakes(overrides, message):
    with pytest.raises(UserError, match=message):
        place(overrides)


def meet(indices, count, work):
    port = free_port(2)

    def host(index):
        with Hosts(Place(count, index, "127.0.0.1", port), timeout=2).joined() as hosts:
            return work(hosts)

    with ThreadPoolExecutor(len(indices)) as pool:
        return [
            call.exception() or call.result() for call in [pool.submit(host, i) for i in indices]
        ]


def test_every_host_gets_every_value_in_order():
    assert meet([2, 0, 1], 3, lambda hosts: hosts.gather(hosts.place.index)) == [[0, 1, 2]] * 3


@pytest.mark.parametrize(("present", "absent"), [([0, 2], 1), ([1, 2], 0)])
def test_a_host_that_never_joins_is_named_on_the_others(present, absent):
    for error in meet(present, 3, lambda _: None):
        assert isinstance(error, RunFailed)
        assert str(error).startswith(f"Host {absent} did not join")


def test_a_difference_is_refused_on_every_host_by_key():
    def work(hosts):
        hosts.require_alike("settings", {"seed": 0, "optimizer.lr": hosts.place.index // 2})

    for error in meet([0, 1, 2], 3, work):
        assert isinstance(error, UserError)
        assert "Host 2" in str(error) and "settings: optimizer.lr." in str(error)


def test_one_hosts_mistake_is_told_to_all():
    def work(hosts):
        if hosts.place.index == 1:
            raise UserError("No data here.")
        hosts.gather(None)

    assert all(str(error).endswith("No data here.") for error in meet([0, 1, 2], 3, work))
