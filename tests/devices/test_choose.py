import pytest

from ropeway.devices.choose import choose
from ropeway.errors import UserError
from tests.driving import job


def chosen(overrides):
    composed = job(overrides)
    return choose(composed.devices, composed.config.parallel)


def test_auto_reports_the_device_that_it_found():
    choice = chosen("device=auto")
    assert (choice.requested, choice.target.info.name, choice.passed_over) == ("auto", "cpu", {})


def test_fallbacks_are_tried_in_order():
    choice = chosen("device=gpu device.fallback=[tpu,interpreter,cpu]")
    assert (choice.target.info.name, list(choice.passed_over)) == ("interpreter", ["gpu", "tpu"])


@pytest.mark.parametrize(
    "overrides", ["device=gpu", "device=tpu", "device=ascend device.fallback=null"]
)
def test_an_absent_device_without_fallback_is_an_error(overrides):
    with pytest.raises(UserError, match="is not usable"):
        chosen(overrides)


@pytest.mark.parametrize("variable", ["SLURM_JOB_ID", "PBS_JOBID", "RANK_SIZE", "ASCEND_DEVICE_ID"])
def test_a_scheduled_job_falls_back_only_when_asked(variable, monkeypatch):
    monkeypatch.setenv(variable, "1")
    with pytest.raises(UserError, match=f"{variable} is set"):
        chosen("device=ascend")
    assert chosen("device=ascend device.fallback=cpu").target.info.name == "cpu"
