"""What a run and a dry run say of each device's memory."""

import re
from collections import namedtuple
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

from ropeway.devices import xla
from ropeway.devices.choose import opened
from ropeway.devices.hosts.rendezvous import ALONE
from ropeway.errors import UserError
from ropeway.pipelines.scheduling import runner
from tests.support.driving import TINY, job, ropeway, stage, train
from tests.support.texts import SMALL_GPT, write_prose

WIDE = f"{TINY} model=mlp model.hidden=[1024,1024] optimizer=adam"
UNITS = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}


def figures(output):
    """The bytes of the total, the weights, the optimizer's state and the activations."""
    (line,) = re.findall(r"(?m)^Memory .*", output)
    sizes = re.findall(r"([\d,.]+) (\wiB)", line)
    return [float(number.replace(",", "")) * UNITS[unit] for number, unit in sizes]


def test_a_run_and_a_dry_run_print_the_same_figures(capsys):
    run = train(f"{WIDE} train.steps=1")
    total, weights, optimizer, activations = found = figures(capsys.readouterr().out)
    assert weights == pytest.approx(sum(x.nbytes for x in run.weights.values()), rel=0.02)
    assert optimizer == pytest.approx(2 * weights, rel=0.02)
    assert total == pytest.approx(weights + optimizer + activations, rel=0.02)
    runner.dry_run(job(f"{WIDE} train.steps=1"))
    assert figures(capsys.readouterr().out) == found


@pytest.mark.slow
def test_each_remedy_for_activations_lowers_the_compilers_figure():
    def activations(overrides):
        with stage(
            f"{write_prose()} {SMALL_GPT} model.layers=4 train.batch_size=224 {overrides}"
        ) as it:
            return it.footprint.activations

    usual = activations("")
    assert activations("train.accumulate=2") < 0.6 * usual
    assert activations("model.remat=true") < 0.6 * usual


def refusal(overrides, memory):
    """Of a job on cards with so many bytes each."""
    with opened(composed := job(overrides)) as (choice, _):
        choice.target.info = replace(choice.target.info, memory=memory, available=8)
        with pytest.raises(UserError) as raised:
            runner.build_stage(composed, choice, None).footprint.require_room()
    return str(raised.value)


@pytest.mark.slow
def test_the_advice_names_only_what_would_help():
    state = refusal(f"{WIDE} parallel=data", 2**20 * 8)
    assert "parallel=fsdp, which shares the state among the 2 devices." in state
    assert "more devices for parallel=fsdp" in refusal(f"{WIDE} parallel=fsdp", 2**20 * 4)
    activations = refusal(f"{write_prose()} {SMALL_GPT} train.batch_size=224", 2**20)
    for remedy in "train.accumulate=2 or more", "train.precision=bf16", "model.remat=true":
        assert (remedy in activations, remedy in state) == (True, False)
    assert "fsdp" not in activations
    gathered = refusal(f"{TINY} model=mlp model.hidden=[2048,2048] parallel=fsdp", 2**20 * 32)
    assert ("accumulate" in gathered, "batch_size" in gathered) == (False, False)


def test_a_dry_run_changes_nothing_in_a_back_end_of_the_users(capsys):
    own = "device=cpu device._target_=tests.pipelines.assembly.test_footprint.unchangeable"
    runner.dry_run(job(f"{TINY} model=mlp {own}"))
    assert figures(capsys.readouterr().out)


def unchangeable(**_):
    real = xla.cpu(replicas=1, threads=None, deterministic=False, hosts=ALONE)
    return namedtuple("Own", "info load close")(real.info, real.load, real.close)


@pytest.mark.slow
def test_a_dry_run_estimates_a_model_and_devices_that_are_not_here(tmp_path):
    huge = "model=mlp model.hidden=[400000,400000] train.batch_size=320 pipeline.dry_run=true"
    alone, shared = (
        ropeway(f"{huge} {x}").stdout for x in ("", "device=gpu parallel=fsdp parallel.devices=64")
    )
    assert figures(alone)[1] == pytest.approx(4 * 400_000**2, rel=0.01)
    assert figures(shared)[1] == pytest.approx(figures(alone)[1] / 64, rel=0.01)
    assert re.search("IT WOULD NOT FIT: .* What would help: parallel=fsdp", alone)
    assert "NOT ON THIS MACHINE: device=gpu is not usable" in shared
    assert not list(tmp_path.iterdir())
    assert "not usable" in ropeway("device=gpu pipeline.dry_run=true", code=2).stderr


class Greedy:
    def __call__(self, event):
        jax.block_until_ready(jnp.zeros((2**24, 2**24)))  # beyond any address space


def test_a_failed_allocation_gets_the_same_advice():
    greedy = "+callbacks.greedy._target_=tests.pipelines.assembly.test_footprint.Greedy"
    with pytest.raises(UserError, match=r"ran out of memory\. .* What would help: parallel=fsdp"):
        train(f"{WIDE} parallel=data train.steps=1 {greedy}")
