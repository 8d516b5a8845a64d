"""What job scripts' variables and rank tables mean, and how NPUs are told from their absence."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ropeway.devices.ascend import vendor
from ropeway.devices.ascend.layout import first_card, plan_layout
from ropeway.devices.ascend.rendezvous import plan_rendezvous
from ropeway.devices.hosts.finding import Place
from ropeway.devices.hosts.rank_table import read_rank_table
from ropeway.errors import UserError
from tests.support.driving import needs_mindspore, opened

VISIBLE = "ASCEND_RT_VISIBLE_DEVICES"
TABLE = json.dumps(
    {
        "version": "1.0",
        "status": "completed",
        "server_count": "1",
        "server_list": [
            {
                "server_id": "node",
                "device": [
                    {"device_id": "6", "device_ip": "127.0.0.6", "rank_id": "1"},
                    {"device_id": "4", "device_ip": "127.0.0.4", "rank_id": "0"},
                ],
            }
        ],
    }
)


@pytest.fixture
def layout(monkeypatch, tmp_path):
    (tmp_path / "table.json").write_text(TABLE)

    monkeypatch.setattr(vendor, "ROOT", tmp_path)
    (tmp_path / "dev").mkdir()

    def on_eight_cards(variables, replicas=None, present=range(8)):
        for card in present:
            (tmp_path / f"dev/davinci{card}").touch()
        for pair in variables.split():
            monkeypatch.setenv(*pair.split("="))
        return plan_layout(replicas, vendor.physical_cards())

    return on_eight_cards


@pytest.mark.parametrize(
    ("variables", "replicas", "size", "cards"),
    [
        ("", None, 8, {n: n for n in range(8)}),
        ("", 2, 2, {0: 0, 1: 1}),
        ("DEVICE_ID=5", None, 1, {0: 5}),
        ("ASCEND_DEVICE_ID=3 RANK_ID=0 RANK_SIZE=1", 1, 1, {0: 3}),
        ("RANK_SIZE=2", None, 2, {0: 0, 1: 1}),
        ("RANK_TABLE_FILE=table.json", None, 2, {0: 4, 1: 6}),
        ("RANK_TABLE_FILE=table.json RANK_ID=1", None, 2, {1: 6}),
        ("RANK_ID=9 RANK_SIZE=16", None, 16, {9: 1}),
        ("RANK_ID=1 RANK_SIZE=4 DEVICE_ID=7", 4, 4, {1: 7}),
    ],
)
def test_ranks_take_the_cards_that_the_job_was_given(layout, variables, replicas, size, cards):
    planned = layout(variables, replicas)
    assert (planned.size, planned.cards) == (size, cards)


@pytest.mark.parametrize(
    ("variables", "replicas", "message"),
    [
        ("", 9, "the driver gives this job 8"),
        ("DEVICE_ID=5", 2, "DEVICE_ID gives this job 1"),
        ("DEVICE_ID=8", 1, "names card 8, but sees cards 0 to 7"),
        ("RANK_ID=0 RANK_SIZE=2", 1, "Use parallel=data"),
        ("RANK_ID=2 RANK_SIZE=2", None, "RANK_ID=2 is not below"),
        ("RANK_SIZE=two", None, "RANK_SIZE=two is not a whole number"),
        ("RANK_SIZE=4 RANK_TABLE_FILE=table.json", None, "has 2 ranks"),
        (f"{VISIBLE}=4,5 RANK_TABLE_FILE=table.json", None, "names card 6, but .* cards 4, 5"),
        (f"{VISIBLE}=5,4", None, "in rising order"),
        (f"{VISIBLE}=4-7", None, "in rising order"),
        (f"{VISIBLE}=7,8", None, "names card 8, but there are 8 here"),
        ("RANK_TABLE_FILE=nowhere.json", None, "cannot be read"),
    ],
)
def test_a_contradictory_job_is_refused(layout, variables, replicas, message):
    with pytest.raises(UserError, match=message):
        layout(variables, replicas)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"completed"', '"initializing"', "status is wrong"),
        ('"server_count": "1"', '"server_count": "2"', "server_count is not the 1"),
        ('"device_id": "6"', '"device_id": "six"', "server_list[0].device[0].device_id is wrong"),
        ('"device_id": "6"', '"device_id": "4"', "device_id names a card twice"),
        ('"rank_id": "0"', '"rank": "0"', "server_list[0].device[1].rank_id is missing"),
        ('"rank_id": "0"', '"rank_id": "1"', "rank_id must count from 0"),
        ("127.0.0.6", "127.0.0", "server_list[0].device[0].device_ip is wrong"),
        ("]}]}", "", "the file is wrong (Invalid JSON"),
    ],
)
def test_a_malformed_rank_table_names_the_field(tmp_path, old, new, message):
    (tmp_path / "table.json").write_text(TABLE.replace(old, new))
    with pytest.raises(UserError, match=re.escape(message)):
        read_rank_table(tmp_path / "table.json")


def test_hccl_takes_a_rank_table_in_place_of_a_scheduler(layout, tmp_path):
    plan = plan_rendezvous(layout("RANK_TABLE_FILE=table.json"), "hccl", 60)
    wanted = {
        "RANK_ID": "1",
        "RANK_SIZE": "2",
        "DEVICE_ID": "6",
        "RANK_TABLE_FILE": str(tmp_path / "table.json"),
    }
    assert plan.ranks[1].items() >= wanted.items()
    assert plan.scheduler is None


@pytest.mark.parametrize(
    ("variables", "replicas", "present", "physical"),
    [
        (f"{VISIBLE}=4,5,6,7", None, range(8), [4, 5, 6, 7]),
        (f"{VISIBLE}=4,5,6,7", 2, range(8), [4, 5]),
        (f"{VISIBLE}=4,5,6,7 DEVICE_ID=2", 1, range(8), [6]),
        (f"{VISIBLE}=4,5,6,7 RANK_TABLE_FILE=table.json", None, range(8), [4, 6]),
        (f"{VISIBLE}=4,6 RANK_TABLE_FILE=table.json RANK_ID=1 DEVICE_ID=6", None, range(8), [6]),
        ("RANK_TABLE_FILE=table.json", None, range(4, 8), [4, 6]),  # in a container
        (f"{VISIBLE}=2,3", None, range(4, 8), [6, 7]),
    ],
)
def test_each_rank_opens_its_physical_card(layout, variables, replicas, present, physical):
    planned = layout(variables, replicas, present)
    found = []
    for local_rank, (rank, env) in enumerate(plan_rendezvous(planned, "hccl", 60).ranks.items()):
        seen = [present[int(n)] for n in env[VISIBLE].split(",")] if VISIBLE in env else present
        found.append(seen[planned.own_card(rank)])
        assert env["DEVICE_ID"] == str(planned.own_card(rank))
        if planned.size > 1 and "RANK_TABLE_FILE" not in env:
            assert seen[local_rank] == found[-1]  # the one that an older MindSpore takes
    assert found == physical
    assert vendor.physical_cards()[first_card(vendor.physical_cards(), Place())] == physical[0]


def test_a_second_process_on_a_host_shows_its_ranks_only_their_cards(layout):
    layout("")
    planned = plan_layout(8, vendor.physical_cards(), Place(index=1, count=2, local_index=1))
    envs = plan_rendezvous(planned, "hccl", 60).ranks.values()
    assert [(env[VISIBLE], env["DEVICE_ID"]) for env in envs] == [("4,5,6,7", n) for n in "0123"]


def test_hccl_waits_as_long_as_a_rank_may_compile_unless_told(layout, monkeypatch):
    def limits(seconds):
        env = plan_rendezvous(layout("", 2), "hccl", seconds).ranks[0]
        return env["HCCL_CONNECT_TIMEOUT"], env["HCCL_EXEC_TIMEOUT"]

    assert [limits(x) for x in (1, 3000, 1e5)] == [
        ("120", "1836"),
        ("3000",) * 2,
        ("7200", "17340"),
    ]
    monkeypatch.setenv("HCCL_CONNECT_TIMEOUT", "200")
    assert limits(3000) == ("200", "3000")


@pytest.mark.slow
def test_the_vendors_python_comes_first_where_there_are_cards(monkeypatch, tmp_path):
    needs_mindspore()
    own = vendor.find_python(None)[0]
    (tmp_path / "vendor").symlink_to(Path(own).parents[1])
    monkeypatch.setenv("PATH", str(tmp_path / "vendor/bin"))
    assert vendor.find_python(None, has_cards=True)[0] == str(tmp_path / "vendor/bin/python3")
    assert vendor.find_python(None)[0] == own


@pytest.mark.slow
def test_open_mpi_does_not_renumber_the_ranks(layout, monkeypatch):
    needs_mindspore()
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    plan = plan_rendezvous(layout("RANK_TABLE_FILE=table.json"), "hccl", 60)
    script = "import os, mindspore.communication; print(os.environ['RANK_ID'])"
    command = [vendor.find_python(None)[0], "-c", script]
    assert subprocess.check_output(command, env=plan.ranks[1]).split()[-1] == b"1"


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Files by which a machine shows an NPU. MindSpore is the real one, and finds no toolkit."""
    monkeypatch.setattr(vendor, "ROOT", tmp_path)

    def having(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return having


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"sys/bus/pci/devices/c1/vendor": "0x19e5", "sys/bus/pci/devices/c1/class": "0x120000"},
            "Load its driver",
        ),
        ({"dev/davinci0": ""}, "no /dev/davinci_manager"),
        pytest.param(
            {"dev/davinci0": "", "dev/davinci_manager": ""},
            "cannot load the CANN toolkit",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_broken_npu_is_an_error_and_no_reason_to_fall_back(machine, files, message):
    if "CANN" in message:
        needs_mindspore()
    machine(files)
    with pytest.raises(UserError, match=message), opened("device=ascend"):
        pass


def test_without_an_npu_or_mindspore_the_cpu_is_next(machine, monkeypatch, tmp_path):
    machine({"sys/bus/pci/devices/c1/vendor": "0x19e5", "sys/bus/pci/devices/c1/class": "0x020000"})
    monkeypatch.setattr(vendor, "_OWN_ENVIRONMENT", "nowhere")
    monkeypatch.setenv("PATH", str(tmp_path))
    with opened("device=ascend") as target:
        assert target.info.name == "cpu"


def test_a_named_python_must_have_mindspore():
    with (
        pytest.raises(UserError, match="has no mindspore"),
        opened(f"device=ascend device.python={sys.executable}"),
    ):
        pass
