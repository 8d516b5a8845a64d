"""Choosing each operator's form for a card, by trying the forms there once.

An operator's form is compiled, portable or decomposed. A form is used only if its result matches
what JAX computes on the host from the operator's decomposition.
"""

import functools
import json
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

import jax
import numpy as np

from ropeway.devices.agreement import TOLERANCES, relative_error
from ropeway.devices.ascend.compiled import COMPILED
from ropeway.devices.ascend.layout import RankLayout
from ropeway.devices.ascend.lowerings import CORE, PORTABLE
from ropeway.devices.ascend.ranks import Ranks, RankSettings
from ropeway.devices.ascend.samples import Sample, samples
from ropeway.devices.ascend.source import Lowering, module_of
from ropeway.devices.graph.translate import Translation
from ropeway.devices.hosts.rendezvous import ALONE
from ropeway.devices.precision import DTYPES
from ropeway.devices.target import Signature, on_host
from ropeway.disk_cache import Entry
from ropeway.errors import RunFailed
from ropeway.ranges import Precision

Preference = Literal["compiled", "portable"]
TABLES: dict[Preference, dict[str, Lowering]] = {"compiled": COMPILED, "portable": PORTABLE}
# The check looks for a form that computes the wrong thing, and not for rounding errors. HF32 and
# CANN's precision modes round as coarsely as fp16.
_LEAST_TOLERANCE = TOLERANCES["fp16"]


@dataclass(frozen=True)
class Kernels:
    """The choice of a form for each operator on a device, which avoids forms that failed there."""

    preferred: Preference
    has_bf16: bool  # whether the device has kernels for bfloat16
    failures: dict[str, dict[str, str]] = field(default_factory=dict)  # by operator, then by form
    is_rehearsal: bool = False

    def form_of(self, op: str) -> str:
        """Returns an operator's first form that has not failed.

        If all have failed, a whole operator is decomposed and a core operator stays portable.
        """
        usable = (x for x in _forms(op, self.preferred) if x not in self.failures.get(op, ()))
        return next(usable, "portable" if op in CORE else "decomposed")

    @property
    def lowerings(self) -> dict[str, Lowering]:
        """The lowering of each operator that is not decomposed."""
        forms = {op: self.form_of(op) for op in PORTABLE | COMPILED}
        return {op: TABLES[x][op] for op, x in forms.items() if x in TABLES}

    @property
    def broken(self) -> list[str]:
        """The core operators of which every form has failed."""
        return [op for op, failed in self.failures.items() if self.form_of(op) in failed]

    @property
    def warning(self) -> str:
        """The warning that tells a user of the failures, or "" if there are none."""
        broken = self.broken
        slower = [f"{op} ({self.form_of(op)})" for op in self.failures if op not in broken]
        sentences = []
        if broken:
            sentences.append(f"No form of {', '.join(broken)} passes its check on this card.")
        if slower:
            sentences.append(
                f"These fail their check, and run in a slower form: {', '.join(slower)}."
            )
        if self.failures:
            sentences.append("`devices --check` checks again, and writes a report.")
        return " ".join(sentences)


ON_A_CARD = Kernels("compiled", has_bf16=True)  # if every check passes
ON_THE_CPU = Kernels("portable", has_bf16=False, is_rehearsal=True)


def cached_kernels(
    settings: RankSettings, preferred: Preference, facts: Mapping[str, str], *, again: bool = False
) -> Kernels:
    """Returns the checked `Kernels`, which are cached on disk for this chip, software and code."""

    def check() -> dict[str, object]:
        logging.getLogger(__name__).info("Checking each of MindSpore's operators, once.")
        return asdict(_check_forms(settings, preferred))

    code = [file.read_text(encoding="utf-8") for file in sorted(Path(__file__).parent.glob("*.py"))]
    key = json.dumps([facts, settings.worker | {"threads": None}, preferred, code], sort_keys=True)
    return Kernels(**Entry("ascend", key).fetch_json(check, again=again))


def _check_forms(settings: RankSettings, preferred: Preference) -> Kernels:
    """Tries each operator's forms in order, on the first card, until one passes."""
    by_operator: dict[str, list[Sample]] = defaultdict(list)
    for sample in samples():
        by_operator[sample.op].append(sample)
    failures: dict[str, dict[str, str]] = defaultdict(dict)
    with closing(SampleRunner(settings)) as trials:
        has_bf16 = not trials.failure(by_operator["matmul"], PORTABLE, ["bf16"])
        precisions: list[Precision] = ["fp32", "fp16", "bf16"] if has_bf16 else ["fp32", "fp16"]
        for op, own in by_operator.items():
            for form in _forms(op, preferred):
                if not (why := trials.failure(own, CORE | {op: TABLES[form][op]}, precisions)):
                    break
                failures[op][form] = why
    return Kernels(preferred, has_bf16, dict(failures))


def _forms(op: str, preferred: Preference) -> list[Preference]:
    order: list[Preference] = ["compiled", "portable"] if preferred == "compiled" else ["portable"]
    return [form for form in order if op in TABLES[form]]


class SampleRunner:
    """A rank on which samples are tried. If a sample kills the rank, a new rank is started."""

    def __init__(self, settings: RankSettings) -> None:
        card = next(iter(settings.layout.cards.values()))
        self._settings = replace(settings, layout=RankLayout(1, {0: card}, None), hosts=ALONE)
        self._ranks: Ranks | None = None

    def failure(
        self, own: Sequence[Sample], forms: Mapping[str, Lowering], precisions: Sequence[Precision]
    ) -> str:
        """Returns why the first failing sample fails, or "" if they all pass."""
        for sample in own:
            for precision in precisions:
                if why := self._sample_failure(sample, forms, precision):
                    return f"in {precision}, {why}"
        return ""

    def close(self) -> None:
        if self._ranks:
            self._ranks.close()

    def _sample_failure(
        self, sample: Sample, forms: Mapping[str, Lowering], precision: Precision
    ) -> str:
        function = functools.partial(sample.computed_in, DTYPES[precision])
        signature = Signature.of((), (), sample.operands)
        graph = Translation(lambda *x: ((), function(*x[2])), signature, 1, "Ascend", forms).graph
        if self._ranks is None or not self._ranks.is_open:
            self._ranks = Ranks(self._settings)
            self._ranks.ask("unload", {0: ()}, keep=[])  # a failed start must not blame a form
        try:
            source = module_of(graph, forms).source
            ((error, *found),) = self._ranks.compile("attempt", sample.operands, source=source)
        except RunFailed as death:
            return str(death).partition(". Its log")[0]
        if error.size:
            return error.tobytes().decode()
        with on_host():
            expected = jax.jit(functools.partial(sample.computed_in, np.float32))(*sample.operands)
        if [x.shape for x in found] != [x.shape for x in expected]:
            return f"its results have the shapes {[x.shape for x in found]}"
        worst = max(map(relative_error, found, jax.device_get(expected)))
        is_close = worst <= max(TOLERANCES[precision], _LEAST_TOLERANCE)
        return "" if is_close else f"its result is off by {worst:.1e}"
