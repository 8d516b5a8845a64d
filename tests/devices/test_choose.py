import platform
import subprocess
import sys

import pytest

from ropeway.devices.choose import choose
from ropeway.errors import UserError
from tests.support.driving import ROOT, TINY, job, ropeway


def chosen(overrides):
    composed = job(overrides)
    return choose(composed.devices, composed.config.parallel.devices)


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


def test_the_environment_sets_the_default_device_and_the_command_line_wins(monkeypatch):
    monkeypatch.setenv("ROPEWAY_DEVICE", "interpreter")
    assert [chosen(line).target.info.name for line in ("", "device=cpu")] == ["interpreter", "cpu"]
    monkeypatch.setenv("ROPEWAY_DEVICE", "npu")
    with pytest.raises(UserError, match="ROPEWAY_DEVICE=npu is not an option"):
        chosen("")


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.raises(UserError, match=r"pip install -e '\.\[openvino\]'"):
        chosen("device=openvino")


@pytest.mark.slow
def test_choosing_devices_changes_no_variable_and_starts_no_telemetry():
    script = f"""
import os, sys
sys.path.insert(0, {str(ROOT)!r})
from tests.support.driving import opened
before = dict(os.environ)
for line in "cpu parallel=data device.threads=1", "openvino", "ascend":
    with opened("device=" + line):
        assert dict(os.environ) == before
assert "openvino_telemetry" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the instruction set is x86's")
def test_openvino_computes_layer_norm_when_onednn_is_limited_to_older_instructions():
    """Only on a CPU with AVX-512 is this a limit, under which OpenVINO alone would crash."""
    overrides = f"{TINY} model=vit model.layers=1 model.width=20 train.steps=1 device=openvino"
    ropeway(overrides, env={"ONEDNN_MAX_CPU_ISA": "AVX2"}, fresh=True)
