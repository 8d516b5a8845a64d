"""Running a stored config again, and judging the result."""

import json
from collections.abc import Mapping, Sequence

import numpy as np
from safetensors.numpy import load_file

from ropeway.conf.composer import Composer
from ropeway.conf.job import Job
from ropeway.conf.overrides import quoted
from ropeway.errors import RunFailed, UserError
from ropeway.pipelines.launch.from_run import locating, whole_config
from ropeway.pipelines.launch.running import execute
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.scheduling.command import Command
from ropeway.pipelines.scheduling.search.space import Space
from ropeway.pipelines.tracking.identity import differences, experiment_settings
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.provenance import dependencies, recording, variables
from ropeway.pipelines.tracking.run import RunSpec, run_name
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import PLACES_TAG, StoredRun

_DEVICE_TAGS = ("device.actual", "device.hardware", "device.threads", "parallel.replicas")
_SHOWN = 6


def main(composer: Composer, overrides: Sequence[str], run: str, tolerance: float) -> None:
    """Runs `reproduce`: repeats a stored run, and fails if weights differ beyond `tolerance`."""
    store = Store(composer.tracking(locating(overrides)))
    original = store.find_weights(run)
    if original.was_pruned:
        raise UserError(
            f"{original} was cut short by a search, so its config gives other weights. "
            "Choose another run."
        )
    terminal.say(f"Reproducing {original}.")
    inherited = whole_config(store, original)
    same_experiment = f"tracking.experiment={quoted(store.experiment_name(original))}"
    job = composer.job([same_experiment, *overrides], inherited)
    if job.config.debug.quick:
        raise UserError("debug=quick stores no weights to compare. Remove it.")
    journal = Journal.new(job.config.tracking.dir)
    name = run_name(["reproduce", original.name], [], {}, journal.id)
    execute(Command(Space.of_one(job), RunSpec(journal, name, tags={"reproduces": original.id})))

    repeat = store.find(journal.id)
    verdict, detail = _verdict(store, original, repeat, tolerance)
    changes = _changes(store, original, repeat, composer.job(locating(overrides), inherited), job)
    store.set_tags(
        repeat,
        {"reproduce.verdict": verdict} | {f"reproduce.{k.lower()}": v for k, v in changes.items()},
    )
    terminal.say()
    terminal.show_facts({"Verdict": f"{verdict}: {detail}"} | changes)
    if verdict == "different":
        changed = [kind.lower() for kind, text in changes.items() if text != "same"]
        cause = "Nothing recorded has changed. On a GPU or NPU, set train.deterministic=true."
        if changed:
            cause = f"What changed: {', '.join(changed)}."
        raise RunFailed(f"{original.name} did not reproduce. {cause}")


def _verdict(
    store: Store, original: StoredRun, repeat: StoredRun, tolerance: float
) -> tuple[str, str]:
    """Compares two runs' weights, and returns a verdict and the detail behind it."""
    if original.tags["weights.sha256"] == repeat.tags["weights.sha256"]:
        return "identical", "the weights are the same in every bit"
    with (
        store.artifact(original, "weights.safetensors") as old,
        store.artifact(repeat, "weights.safetensors") as new,
    ):
        before, after = load_file(old), load_file(new)
    if {k: x.shape for k, x in before.items()} != {k: x.shape for k, x in after.items()}:
        return "different", "the weights have other names or shapes"
    largest = max(float(np.abs(x - after[name]).max()) for name, x in before.items())
    detail = f"the weights differ by up to {largest:.1e} (--tolerance {tolerance:g})"
    name = original.goal.headline
    if all(f"test/{name}" in each.metrics for each in (original, repeat)):
        then, now = original.metrics[f"test/{name}"], repeat.metrics[f"test/{name}"]
        detail += f"; test {name} was {then:.4f} and is {now:.4f}"
    return "within tolerance" if largest <= tolerance else "different", detail


def _changes(
    store: Store, original: StoredRun, repeat: StoredRun, stored: Job, job: Job
) -> dict[str, str]:
    """Returns what differs between two runs, as a line for each kind of input in `_origins`."""
    before, after = _origins(store, original, stored), _origins(store, repeat, job)
    found = {}
    for kind in before:
        changed = differences(before[kind], after[kind])
        are_hashes = kind in ("Data", "Code")
        found[kind] = [f"{name} changed" if are_hashes else text for name, text in changed.items()]
    found["Settings"] += [f"${x} changed" for x in variables.changed_since(original.tags, job)]
    read = dependencies.changed_since(original.tags, job.config.tracking, if_in_doubt=False)
    found["Data"] += [f"{name} changed" for name in read]
    own = [name for name in found["Code"] if name.startswith("ropeway.")]
    if len(own) > _SHOWN:  # another release
        others = [name for name in found["Code"] if name not in own]
        found["Code"] = [f"{len(own)} of Ropeway's own modules changed", *others]
    if original.resumes:
        found["Device"].append(f"the original was resumed ({original.tags[PLACES_TAG]})")
    return {kind: _listed(items) for kind, items in found.items()}


def _origins(store: Store, run: StoredRun, job: Job) -> dict[str, Mapping[str, object]]:
    """Returns what a run was made from: its settings, data, code, packages and device."""
    code = json.loads(store.text(run, recording.CODE_FILE))
    requirements = store.text(run, recording.PACKAGES_FILE).splitlines()
    packages = dict(line.split("==", 1) for line in requirements)
    return {
        "Settings": experiment_settings(job.config),
        "Data": run.tags_under("data.part."),
        "Code": {module: x for module, x in code.items() if not x.startswith("version")},
        "Packages": packages | run.tags_under("version."),
        "Device": {tag: run.tags.get(tag, "") for tag in _DEVICE_TAGS}
        | {"device.kernels": run.kernels},
    }


def _listed(items: list[str]) -> str:
    more = [f"and {len(items) - _SHOWN} more"] if len(items) > _SHOWN else []
    return "; ".join([*items[:_SHOWN], *more]) or "same"
