"""The stage that compares a device with the reference."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from ropeway.conf.schema import Experiment
from ropeway.devices.agreement import TOLERANCES
from ropeway.devices.choose import Reference
from ropeway.devices.operators import check_operators
from ropeway.devices.target import Target, require_precision
from ropeway.errors import RunFailed, UserError
from ropeway.pipelines.assembly.programs import Programs
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.reports.formats import as_markdown
from ropeway.pipelines.stages import reports
from ropeway.pipelines.stages.loading import assemble
from ropeway.pipelines.stages.parity import report
from ropeway.pipelines.stages.parity.compare import (
    SHALLOW_LAYERS,
    Difference,
    compare,
    drift,
    update_error,
    usual_gradient_tolerance,
)
from ropeway.pipelines.stages.parity.kinks import with_faded_kinks
from ropeway.pipelines.stages.parity.probe import Observation, Probe
from ropeway.pipelines.system.cache import Cache
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.training.batches import Batches
from ropeway.pipelines.training.state import StepInputs, TrainState
from ropeway.ranges import Natural, Positive


class Parity:
    """The stage that takes the same steps on a device and the reference, and compares them.

    If they differ, it fails and names the first quantity that differs.
    """

    def __init__(
        self,
        *,
        steps: Natural,
        operators: Literal["full", "short", "none"],
        tolerance: Positive | None,
        gradient_tolerance: Positive | None,
        experiment: Experiment,
        from_run: str | None,
        target: Target,
        reference: Reference,
        store: Store,
        cache: Cache,
        fade_kinks: bool | None = None,
    ) -> None:
        if not steps and operators == "none":
            raise UserError(
                "pipeline.steps=0 with pipeline.operators=none compares nothing. Change one."
            )
        self.steps, self.operators = steps, operators
        self.target, self.reference = target, reference
        self.precision = experiment.train.precision
        require_precision(target, self.precision)
        coarser = max(TOLERANCES[self.precision], TOLERANCES[reference.precision])
        self.tolerance = tolerance or coarser
        self.gradient_tolerance = gradient_tolerance
        self.title = f"{target.info.label(self.precision)} against {reference.label}"
        self.plan = {"reference": reference.label}
        if steps:
            self.assembly = assemble(experiment, store, cache, from_run).without_accumulation()
            pieces = max(target.info.replicas, reference.target.info.replicas)
            self.plan = reports.plan_of(self.assembly, pieces) | self.plan
            replicas = reference.target.info.replicas
            self.batches = Programs(self.assembly, target).batches().in_one_shape(steps, replicas)
            if fade_kinks is None:
                fade_kinks = len(self.assembly.summary.layers) > SHALLOW_LAYERS
            self.ours = _probe(Programs(self.assembly, target), self.batches, fade_kinks)
            precise = self.assembly.with_train(precision=reference.precision)
            self.theirs = _probe(Programs(precise, reference.target), self.batches, fade_kinks)

    def run(self, run: Run) -> dict[str, float]:
        results: dict[str, float] = {}
        mismatches = []
        if self.steps:
            mismatches += self._check_model(run, results)
        if self.operators != "none":
            mismatches += self._check_operators(run, results)
        run.metrics(results)
        verdict = "mismatch" if mismatches else "ok"
        run.tags({"parity.verdict": verdict, "parity.reference": self.reference.label})
        if mismatches:
            raise RunFailed(f"Parity fails for {self.title}. {' '.join(mismatches)}")
        terminal.say(f"\nParity holds for {self.title}.")
        if self.target.info.label(self.precision) == self.reference.label:
            name = self.target.info.name
            terminal.say(f"Both sides ran on {name}, so this says nothing about another device.")
        return results

    def _check_model(self, run: Run, results: dict[str, float]) -> list[str]:
        """Compares the model's steps, adds to `results`, and returns a message for any mismatch."""
        differences, drifts = self._compare_steps(run)
        self._log(run, "parity", report.MODEL_COLUMNS, report.model_rows(differences))
        terminal.say()
        shown = report.telling(differences)
        terminal.show_table(report.MODEL_COLUMNS, report.model_rows(shown))
        if len(shown) < len(differences):
            terminal.say(
                "These are the largest error and any first mismatch of each kind. "
                f"reports/parity.md has all {len(differences):,} rows."
            )
        report.draw(run, self.title, differences, drifts)
        terminal.say(f"Drift after {self.steps} steps on its own (not judged): {drifts[-1]:.1e}")
        for kind in dict.fromkeys(d.kind for d in differences):
            results[f"parity/{kind}"] = max(d.error for d in differences if d.kind == kind)
        if (first := next((d for d in differences if not d.passes), None)) is None:
            return []
        run.tags({"parity.first_mismatch": first.name or first.kind})
        what = f"the {first.kind} of {first.name}" if first.name else f"the {first.kind}"
        return [
            f"The first to diverge is {what}, by {first.error:.1e} at step {first.step} "
            f"(tolerance {first.tolerance:.1e})."
        ]

    def _check_operators(self, run: Run, results: dict[str, float]) -> list[str]:
        """Compares single operators, adds to `results`, and returns a message for any mismatch."""
        sides = self.target, self.precision, self.reference.target, self.reference.precision
        findings = list(check_operators(*sides, short=self.operators == "short"))
        rows = report.operator_rows(findings, self.tolerance)
        self._log(run, "operators", report.OPERATOR_COLUMNS, rows)
        worst = report.operator_rows(report.worst_cases(findings, self.tolerance), self.tolerance)
        terminal.say("\nEach operator's worst cases:")
        terminal.show_table(report.OPERATOR_COLUMNS, worst)
        failed = [finding for finding in findings if not finding.passes(self.tolerance)]
        results |= {"operators/cases": len(findings), "operators/failed": len(failed)}
        if not failed:
            return []
        first = f"{failed[0].operator}, {failed[0].variant}"
        return [f"{len(failed)} of {len(findings)} operator cases fail, first {first}."]

    def _compare_steps(self, run: Run) -> tuple[list[Difference], list[float]]:
        """Returns each quantity's difference at its worst step, and the drift after each step.

        For the differences, both sides start each step from the reference's state. For the drift,
        the device also trains on from its own state.
        """
        assembly, batches = self.assembly, self.batches
        reports.describe_inputs(run, assembly)
        self.ours.compile()
        self.theirs.compile()
        reports.describe_program(run, self.ours.program)
        state = own_state = self.theirs.step.initial_state(assembly.weights())
        usual = usual_gradient_tolerance(self.tolerance, len(assembly.summary.layers))
        tolerances = self.tolerance, self.gradient_tolerance or usual
        by_step, drifts = [], []
        for step in range(self.steps):
            ours, theirs = (x.observe(state, batches, step) for x in (self.ours, self.theirs))
            found = compare(assembly.task, ours, theirs, step + 1, *tolerances)
            by_step.append([*found, self._update_difference(state, batches.first(step)[0], ours)])
            state, own_state = theirs.state, self.ours.observe(own_state, batches, step).state
            drifts.append(drift(own_state.weights, state.weights))
            run.metrics({"parity/drift": drifts[-1]}, step + 1)
        histories = zip(*by_step, strict=True)
        return [max(each, key=lambda d: (not d.passes, d.error)) for each in histories], drifts

    def _update_difference(
        self, before: TrainState, step_inputs: StepInputs, ours: Observation
    ) -> Difference:
        exact = self.ours.exact_update(before, step_inputs, ours.gradients)
        error = update_error(before.weights.params, ours.state.weights.params, exact)
        allowed = self.gradient_tolerance or math.sqrt(self.tolerance)
        return Difference("update", "", error, allowed, int(step_inputs.step) + 1)

    def _log(self, run: Run, name: str, columns: Sequence[str], rows: list[Sequence[str]]) -> None:
        sides = (("Device", self.target.info), ("Reference", self.reference.target.info))
        facts = "".join(
            f"- {side}: {i.name} on {i.hardware}; {i.versions_text}\n" for side, i in sides
        )
        run.text(f"reports/{name}.md", f"# {self.title}\n\n{facts}\n{as_markdown(columns, rows)}")


def _probe(programs: Programs, batches: Batches, fade_kinks: bool) -> Probe:
    def load() -> Probe:
        step = programs.step()
        if fade_kinks:
            step = replace(step, rewrite=with_faded_kinks(step.rewrite))
        return Probe(programs.target, step, batches)

    return programs.loaded(("probe", batches.shaping, fade_kinks), load)
