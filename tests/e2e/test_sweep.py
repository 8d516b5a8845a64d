import pytest

from tests.driving import TINY, ropeway, runs

pytestmark = pytest.mark.slow
SMALL = f"{TINY} model=mlp train.steps=8"


def test_each_trial_is_a_child_with_its_own_devices(mlflow):
    ropeway(f"-m {SMALL} parallel=data parallel.devices=1,2,4")
    parent, *children = runs(mlflow)
    assert {run.data.tags["mlflow.parentRunId"] for run in children} == {parent.info.run_id}
    found = {run.info.run_name[:-5]: run.data.tags["parallel.replicas"] for run in children}
    assert found == {"devices_1": "1", "devices_2": "2", "devices_4": "4"}
