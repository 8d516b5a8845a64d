"""What can be shown of the GPU's path without one."""

import operator
import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace
from typing import get_args

import jax
import jax.numpy as jnp
import pytest

from ropeway.devices.jaxprs import equations_in
from ropeway.devices.xla import nvidia
from ropeway.devices.xla import target as xla
from ropeway.devices.xla.nvidia import with_fused_attention
from ropeway.errors import UserError
from ropeway.ranges import Precision
from tests.support.driving import ROOT, TINY, opened, stage, train
from tests.support.texts import SMALL_GPT, write_prose

DRIVER = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {}  Release Build\nGCC: 12.2.0"


@pytest.fixture
def card(monkeypatch, tmp_path):
    """The files by which a machine shows an NVIDIA card and its driver."""
    monkeypatch.setattr(nvidia, "ROOT", tmp_path)
    for name in "CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS":
        monkeypatch.delenv(name, raising=False)

    def with_driver(version):
        for name, text in ("dev/nvidia0", ""), ("proc/driver/nvidia/version", DRIVER):
            (tmp_path / name).parent.mkdir(parents=True)
            (tmp_path / name).write_text(text.format(version))

    return with_driver


def note(device):
    with opened(f"device={device}") as target:
        return target.info.note


@pytest.mark.parametrize(("driver", "extra"), [("580.65.06", "cuda"), ("535.183.01", "cuda12")])
def test_a_card_that_jax_cannot_use_is_named_with_the_install_command(card, capsys, driver, extra):
    assert note("auto") == ""
    card(driver)
    train(f"{TINY} model=mlp train.steps=1")
    shown = capsys.readouterr().out
    assert shown.count("has an NVIDIA card") == shown.count(f"pip install -e '.[{extra}]'") == 2
    with pytest.raises(UserError, match=rf"pip install -e '\.\[{extra}\]'"):
        note("gpu")
    assert f'\n{extra} = ["jax[cuda' in (ROOT / "pyproject.toml").read_text()


def test_who_chooses_the_cpu_or_hides_the_card_is_not_told(card, monkeypatch):
    card("580.65.06")
    assert note("cpu") == ""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert note("auto") == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "fraction"),
    [
        ({}, "0.95"),
        ({"XLA_CLIENT_MEM_FRACTION": "0.4"}, "0.4"),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}, "0.5"),
    ],
)
def test_jax_starts_with_a_cpu_beside_the_card_and_takes_its_memory_as_needed(variables, fraction):
    script = """
import os, jax
from jax._src import xla_bridge
from jaxlib import xla_client
from ropeway.devices.runtime import start_jax
from ropeway.devices.target import on_host
discover = xla_bridge._discover_and_register_pjrt_plugins
def watched():  # a CUDA plugin reads its options here
    options = xla_client.generate_pjrt_gpu_plugin_options()
    print(options.get("preallocate"), options.get("memory_fraction"))
    discover()
xla_bridge._discover_and_register_pjrt_plugins = watched
start_jax(accelerators=True, cpu_devices=1, threads=None)
with on_host():
    print(jax.config.jax_platforms)
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", script],
        env=os.environ | {"JAX_PLATFORMS": "cuda"} | variables,
        text=True,
    )
    assert [printed.split()[n] for n in (0, 1, -1)] == ["False", fraction, "cuda,cpu"]


@pytest.mark.parametrize(
    ("capability", "precisions", "is_fused"),
    [
        ("7.5", {"fp32", "fp16"}, False),
        ("8.0", {"fp32", "tf32", "bf16", "fp16"}, True),
        ("12.0", {"fp32", "tf32", "bf16", "fp16"}, True),
        ("gfx90a", {"fp32", "bf16", "fp16"}, False),
    ],
)
def test_a_card_is_offered_only_what_its_generation_has(capability, precisions, is_fused):
    card = SimpleNamespace(platform="gpu", compute_capability=capability)
    assert xla._capabilities_of(card) & {*get_args(Precision)} == precisions
    assert (xla._rewrite_for(card, deterministic=False) is with_fused_attention) == is_fused


def test_a_language_model_in_half_precision_has_no_product_in_float32():
    with stage(f"{write_prose()} {SMALL_GPT} train.precision=bf16") as built:
        step = replace(built.trainer.step, rewrite=operator.call)
        traced = jax.make_jaxpr(step.forward)(built.trainer.shapes, *built.batches.first())
    products = [x for x in equations_in(traced.eqns) if x.primitive is jax.lax.dot_general_p]
    assert {x.aval.dtype.name for product in products for x in product.invars} == {"bfloat16"}


def test_xla_knows_the_options_for_determinism():
    def scatter(x):
        return x.at[jnp.array([0, 0])].add(1)

    assert jax.jit(scatter, compiler_options=xla._DETERMINISTIC)(jnp.zeros(1)) == 2
    assert xla._DETERMINISTIC["xla_gpu_enable_scatter_determinism_expander"]
    with pytest.raises(Exception, match="No such compile option"):
        jax.jit(scatter, compiler_options={"xla_gpu_no_such_option": True})(jnp.zeros(1))


@pytest.mark.parametrize(("precision", "asked"), [("fp32", "HIGHEST"), ("tf32", "HIGH")])
def test_tf32_asks_for_fewer_bits_in_every_product_and_convolution(precision, asked):
    with stage(
        f"{TINY} model=resnet_block train.precision={precision} device.native=false"
    ) as built:
        jaxpr = built.trainer.program.listings()["jaxpr.txt"]
    products = jaxpr.count("conv_general_dilated[") + jaxpr.count("dot_general[")
    assert jaxpr.count(f"precision=(Precision.{asked}, Precision.{asked})") == products > 5


def test_a_device_without_tf32_computes_in_fp32_and_says_so(capsys):
    overrides = f"{TINY} model=mlp train.steps=2 device=openvino"
    run = train(f"{overrides} train.precision=tf32")
    assert "openvino has no tf32, so this run computes in fp32." in capsys.readouterr().out
    assert run.tags["device.precision"] == "fp32"
    assert run.history["train/loss"] == train(overrides).history["train/loss"]
