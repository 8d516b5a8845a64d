"""The targets behind `device=ascend` and `device=mindspore_cpu`, which share all their code."""

import functools
import logging
import os
import re
from collections import Counter
from dataclasses import replace
from typing import Any, Literal

from ropeway.devices.ascend import ranks, vendor
from ropeway.devices.ascend.kernels import ON_THE_CPU, Kernels, Preference, cached_kernels
from ropeway.devices.ascend.layout import first_card, given_card, plan_layout
from ropeway.devices.ascend.program import MindSporeProgram
from ropeway.devices.ascend.rendezvous import job_id
from ropeway.devices.ascend.samples import samples
from ropeway.devices.graph.recognition import keep_whole
from ropeway.devices.graph.translate import Translation
from ropeway.devices.hosts.rendezvous import Hosts
from ropeway.devices.memory import peak_host_memory, require_memory
from ropeway.devices.runtime import cpu_name, start_jax
from ropeway.devices.sharding.transform import on_shards
from ropeway.devices.target import DeviceAbsent, Signature, Step, TargetInfo
from ropeway.errors import UserError
from ropeway.ranges import Positive

Mode = Literal["graph", "eager"]
JitLevel = Literal["O0", "O1"]
PrecisionMode = Literal[
    "must_keep_origin_dtype",
    "force_fp16",
    "force_fp32",
    "allow_fp32_to_fp16",
    "allow_fp32_to_bf16",
    "allow_mix_precision",
    "allow_mix_precision_fp16",
    "allow_mix_precision_bf16",
]
_COMPILE_SECONDS = 7200  # the longest that HCCL can be told to wait for a rank
_RANK_BYTES = 150 * 2**20  # a process's private memory once it has imported MindSpore
_FIRST_910 = re.compile(r"Ascend ?910\D*")  # later chips have bf16, and a further digit


def ascend(
    replicas: int | None,
    threads: int | None,
    python: str | None,
    mode: Mode,
    timeout: Positive,
    precision_mode: PrecisionMode,
    hf32: bool,
    deterministic: bool,
    hosts: Hosts,
    jit_level: JitLevel = "O0",
    compile_timeout: Positive = _COMPILE_SECONDS,
    kernels: Preference = "compiled",
) -> "MindSporeTarget":
    """Opens `device=ascend`. Raises `DeviceAbsent` if this machine has no Ascend NPU."""
    vendor.require_driver()
    try:
        python, _ = vendor.find_python(python, has_cards=True)
    except DeviceAbsent as error:  # the NPU is there, so this is no reason to fall back
        raise UserError(f"This machine has Ascend NPUs, but {error}") from error
    npus = vendor.ask_npus(python, first_card(vendor.physical_cards(), hosts.place))
    worker = {
        "target": "Ascend",
        "collectives": "hccl",
        "mode": mode,
        "jit_level": jit_level,
        "threads": threads,
        "precision_mode": precision_mode,
        "hf32": hf32,
        "deterministic": deterministic,
    }
    physical = vendor.physical_cards(npus["count"])
    layout = plan_layout(replicas, physical, hosts.place)
    settings = ranks.RankSettings(python, layout, timeout, compile_timeout, worker, hosts)
    _prepare(settings)
    chosen = cached_kernels(settings, kernels, _chip_facts(npus["chip"], npus["versions"]))
    tags = {
        "ascend.cards": ",".join(str(physical[card]) for card in layout.cards.values()),
        "ascend.visible_cards": os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "all"),
        "ascend.kernels": kernels,
        "ascend.failed_checks": ",".join(chosen.failures) or "none",
    }
    if chosen.warning:
        logging.getLogger(__name__).warning(chosen.warning)
    return MindSporeTarget(
        settings,
        chosen,
        tags,
        name="ascend",
        hardware=npus["chip"],
        available=npus["count"],
        visibility_variable=None if given_card() is not None else "ASCEND_RT_VISIBLE_DEVICES",
        versions=npus["versions"],
    )


def mindspore_cpu(
    replicas: int | None,
    threads: int | None,
    python: str | None,
    mode: Mode,
    timeout: Positive,
    hosts: Hosts,
    jit_level: JitLevel = "O0",
    compile_timeout: Positive = _COMPILE_SECONDS,
    deterministic: bool = False,
) -> "MindSporeTarget":
    """Opens `device=mindspore_cpu`, which runs the Ascend program on the CPU."""
    python, versions = vendor.find_python(python)
    threads = 1 if deterministic else threads  # with more, the last bits differ from run to run
    worker = {"target": "CPU", "collectives": "mccl", "threads": threads}
    worker |= {"mode": mode, "jit_level": jit_level}
    layout = plan_layout(replicas, None, hosts.place)
    require_memory(
        len(layout.cards) * _RANK_BYTES,
        f"parallel.devices={layout.size}, with a MindSpore process for each,",
        "Lower it.",
    )
    settings = ranks.RankSettings(python, layout, timeout, compile_timeout, worker, hosts)
    _prepare(settings)
    return MindSporeTarget(
        settings,
        ON_THE_CPU,
        {},
        name="mindspore_cpu",
        hardware=cpu_name(),
        versions=versions,
        note="This is a rehearsal on CPU: MindSpore runs the Ascend program, but on no NPU.",
    )


def _chip_facts(chip: str, versions: dict[str, str]) -> dict[str, str]:
    """Returns the facts under which the result of the operator checks is cached."""
    return {"chip": chip, **versions}


def _prepare(settings: ranks.RankSettings) -> None:
    if os.environ.get("MS_ROLE") == "MS_SCHED":
        # msrun starts the user's command once more, to be the scheduler.
        os.execv(settings.python, settings.command(0, parent=os.getppid()))
    start_jax(accelerators=False, cpu_devices=1, threads=settings.worker["threads"])


class MindSporeTarget:
    """A `Target` whose replicas are MindSpore worker processes, started on first use."""

    def __init__(
        self, settings: ranks.RankSettings, kernels: Kernels, tags: dict[str, str], **info: Any
    ) -> None:
        self.settings, self.kernels = settings, kernels
        # The rehearsal has no kernels for bf16, but rounds as they would.
        halves = ["fp16", "bf16"] if kernels.has_bf16 or kernels.is_rehearsal else ["fp16"]
        if not kernels.has_bf16 and _FIRST_910.fullmatch(info["hardware"]):
            halves = []  # it saturates, so the loss scale would see no overflow and keep growing
        self._ranks: ranks.Ranks | None = None
        self.info = TargetInfo(
            replicas=settings.layout.size,
            share=range(min(settings.layout.cards), max(settings.layout.cards) + 1),
            capabilities=frozenset({"fp32", *halves, "data_parallel", "fsdp", "benchmark"}),
            rewrite=keep_whole,
            tags=tags | ({"job.id": job} if (job := job_id()) else {}),
            **info,
        )

    def load(self, step: Step, signature: Signature) -> MindSporeProgram:
        device = f"device={self.info.name}"
        sharding, shapes = self.info.sharding, signature.state
        rank_step = on_shards(step, shapes, sharding)
        rank_signature = replace(signature, state=sharding.shapes(shapes))
        translate = functools.partial(
            Translation, rank_step, rank_signature, self.info.replicas, device
        )
        return MindSporeProgram(
            translate, self.kernels, self.settings.layout, self._started_ranks, shapes, sharding
        )

    def check_kernels(self) -> tuple[list[tuple[str, str, str]], str, bool]:
        """Checks each operator's forms again. Returns a row for each, a summary and a verdict."""
        self.close()
        ranks.close_idle()  # the check needs a card to itself
        facts = _chip_facts(self.info.hardware, self.info.versions)
        found = cached_kernels(self.settings, self.kernels.preferred, facts, again=True)
        self.kernels = self.kernels if self.kernels.is_rehearsal else found
        rows = [
            (op, found.form_of(op), "; ".join(map(" ".join, found.failures.get(op, {}).items())))
            for op in dict.fromkeys(sample.op for sample in samples())
        ]
        forms = ", ".join(f"{n} {form}" for form, n in Counter(row[1] for row in rows).items())
        return rows, f"{forms}. {found.warning or 'None fails its check.'}", not found.broken

    def _started_ranks(self) -> ranks.Ranks:
        if self._ranks is None or not self._ranks.is_open:
            self._ranks = ranks.acquire(self.settings)
        return self._ranks

    def peak_memory(self) -> int:
        if self.settings.worker["target"] == "CPU":
            return sum(map(peak_host_memory, self._started_ranks().pids))
        return sum(int(size) for (size,) in self._started_ranks().ask_all("peak_memory"))

    def close(self) -> None:
        if self._ranks is not None:
            ranks.release(self._ranks)
            self._ranks = None
