"""`device=ascend` and `device=mindspore_cpu`: one path, with two names for MindSpore's back end."""

import os
from typing import Any, Literal

from ropeway.devices.ascend import ranks, vendor
from ropeway.devices.ascend.layout import given_card, plan_layout
from ropeway.devices.ascend.program import MindSporeProgram
from ropeway.devices.ascend.rendezvous import job_id
from ropeway.devices.graph.translate import Translation
from ropeway.devices.hosts.rendezvous import Hosts
from ropeway.devices.memory import require_memory
from ropeway.devices.runtime import cpu_name, peak_host_memory, start_jax
from ropeway.devices.target import DeviceAbsent, Signature, Step, TargetInfo
from ropeway.errors import UserError
from ropeway.ranges import Positive

Mode = Literal["graph", "eager"]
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
_RANK_BYTES = 150 * 2**20  # what a process has to itself once it has imported MindSpore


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
) -> "MindSporeTarget":
    """Opens `device=ascend`. Raises `DeviceAbsent` if this machine has no Ascend NPU."""
    vendor.require_driver()
    try:
        python, _ = vendor.find_python(python)
    except DeviceAbsent as error:  # the NPU is there, so this is no reason to fall back
        raise UserError(f"This machine has Ascend NPUs, but {error}") from error
    npus = vendor.ask_npus(python, given_card() or 0)
    worker = {
        "target": "Ascend",
        "collectives": "hccl",
        "mode": mode,
        "threads": threads,
        "precision_mode": precision_mode,
        "hf32": hf32,
        "deterministic": deterministic,
    }
    layout = plan_layout(replicas, npus["count"], hosts.place)
    settings = ranks.RankSettings(python, layout, timeout, worker, hosts)
    cards = ",".join(map(str, settings.layout.cards.values()))
    tags = {
        "ascend.cards": cards,
        "ascend.visible_cards": os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "all"),
    }
    return MindSporeTarget(
        settings,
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
) -> "MindSporeTarget":
    """Opens `device=mindspore_cpu`, which runs the Ascend program on the CPU."""
    python, versions = vendor.find_python(python)
    worker = {"target": "CPU", "collectives": "mccl", "mode": mode, "threads": threads}
    layout = plan_layout(replicas, None, hosts.place)
    require_memory(
        len(layout.cards) * _RANK_BYTES,
        f"parallel.devices={layout.size}, with a MindSpore process for each,",
        "Lower it.",
    )
    return MindSporeTarget(
        ranks.RankSettings(python, layout, timeout, worker, hosts),
        {},
        name="mindspore_cpu",
        hardware=cpu_name(),
        versions=versions,
        note="This is a rehearsal on CPU: MindSpore runs the Ascend program, but on no NPU.",
    )


class MindSporeTarget:
    """A `Target` whose replicas are MindSpore worker processes, started on first use."""

    def __init__(self, settings: ranks.RankSettings, tags: dict[str, str], **facts: Any) -> None:
        if os.environ.get("MS_ROLE") == "MS_SCHED":
            # msrun starts the user's command once more, to be the scheduler.
            os.execv(settings.python, settings.command(0, parent=os.getppid()))
        start_jax(accelerators=False, cpu_devices=1, threads=settings.worker["threads"])
        self._settings = settings
        self._ranks: ranks.Ranks | None = None
        self.info = TargetInfo(
            replicas=settings.layout.size,
            share=range(min(settings.layout.cards), max(settings.layout.cards) + 1),
            capabilities=frozenset({"fp32", "fp16", "data_parallel", "benchmark"}),
            tags=tags | ({"job.id": job} if (job := job_id()) else {}),
            **facts,
        )

    def load(self, step: Step, signature: Signature) -> MindSporeProgram:
        translation = Translation(step, signature, self.info.replicas, f"device={self.info.name}")
        return MindSporeProgram(translation, self._settings.layout, self._started_ranks)

    def _started_ranks(self) -> ranks.Ranks:
        if self._ranks is None or not self._ranks.is_open:
            self._ranks = ranks.acquire(self._settings)
        return self._ranks

    def peak_memory(self) -> int:
        if self._settings.worker["target"] == "CPU":
            return sum(map(peak_host_memory, self._started_ranks().pids))
        everyone = dict.fromkeys(self._settings.layout.cards, ())
        return sum(int(size) for (size,) in self._started_ranks().ask("peak_memory", everyone))

    def close(self) -> None:
        if self._ranks is not None:
            ranks.release(self._ranks)
            self._ranks = None
