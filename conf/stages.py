"""A pipeline of several stages, as one job for each stage, in an order in which they can run."""

import graphlib
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from ropeway.conf.credentials import redacted
from ropeway.conf.inherited import INHERITED_WITH_WEIGHTS, Inherited, refuse_changes_to_stored_model
from ropeway.conf.job import Job, StageJob
from ropeway.conf.mistakes import invalid_value
from ropeway.conf.nested import flattened
from ropeway.conf.overrides import as_line
from ropeway.conf.schema import Experiment, Wiring
from ropeway.errors import UserError, suggest

Compose = Callable[[Sequence[str], Inherited], Job]


def stage_jobs(
    whole: Job, compose: Compose, groups: Sequence[str], unresolved: dict[str, Any]
) -> dict[str, StageJob]:
    """Composes a job for each stage of a pipeline, in an order in which they can run.

    `unresolved` is `pipeline.stages` with its interpolations.
    """
    pipeline = whole.config.pipeline
    wirings = {name: _wiring(name, declared) for name, declared in pipeline.stages.items()}
    replaced = pipeline.from_run_replaces
    if replaced and replaced not in wirings:
        raise UserError(
            f"pipeline.from_run_replaces={replaced} is not a stage. {suggest(replaced, wirings)}"
        )
    if whole.config.from_run and not replaced:
        raise UserError(
            "This pipeline does not use from_run. Remove it, or set pipeline.from_run_replaces."
        )
    if whole.config.input:
        raise UserError("With several stages, set input in the overrides of the one that predicts.")
    stages: dict[str, StageJob] = {}
    for name in _ordered(wirings):
        wiring = wirings[name]
        inputs = {_config_key(key): _reference(text) for key, text in wiring.inputs.items()}
        trainer = stages[inputs["from_run"][0]].job if "from_run" in inputs else None
        if trainer and "dataset" not in wiring.overrides:  # its data may be a stage's output
            upstream = stages[inputs["from_run"][0]].inputs
            inputs = {key: x for key, x in upstream.items() if key.startswith("dataset.")} | inputs
        if whole.config.from_run and name == replaced:  # later stages take that run's settings
            wiring = wiring.model_copy(update={"overrides": {}})
        try:
            job = _job(name, wiring, whole, trainer, compose, groups)
        except UserError as error:
            raise error.within(f"stage {name}") from error
        stages[name] = StageJob(job, inputs, wiring.after, _sources(unresolved.get(name)))
    return stages


def _sources(declared: object) -> dict[str, str]:
    """Returns the first pipeline setting that each of a stage's overrides refers to, by key."""
    overrides = declared.get("overrides") if isinstance(declared, dict) else None
    return {
        key: found[1]
        for key, value in (flattened(overrides) if isinstance(overrides, dict) else {}).items()
        if (found := re.search(r"\$\{pipeline\.([\w.]+)\}", str(value)))
    }


def _wiring(name: str, declared: dict[str, Any]) -> Wiring:
    try:
        wiring = Wiring(**declared)
    except ValidationError as error:
        raise invalid_value(error, f"pipeline.stages.{name}") from error
    if bool(wiring.use) == ("_target_" in declared):
        raise UserError(f"The stage {name} needs either `use: PIPELINE` or `_target_: CLASS`.")
    return wiring


def _reference(text: str) -> tuple[str, str]:
    stage, _, output = text.rpartition(".")
    if not stage:
        raise UserError(f"The input {text} names no output. Write it as STAGE.OUTPUT.")
    return stage, output


def _config_key(key: str) -> str:
    return key if "." in key or key in ("from_run", "input") else f"pipeline.{key}"


def _ordered(wirings: dict[str, Wiring]) -> list[str]:
    """Returns the stages' names in their written order, as far as their dependencies allow."""
    needs = {
        name: [*(_reference(text)[0] for text in wiring.inputs.values()), *wiring.after]
        for name, wiring in wirings.items()
    }
    for name, others in needs.items():
        for other in filter(lambda other: other not in needs, others):
            raise UserError(
                f"The stage {name} refers to {other}, which is not a stage. {suggest(other, needs)}"
            )
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        raise UserError(
            f"The stages wait for each other: {' -> '.join(error.args[1])}. Remove one reference."
        ) from error
    order: list[str] = []
    while waiting := [name for name in needs if name not in order]:
        order.append(next(name for name in waiting if {*needs[name]} <= {*order}))
    return order


def _lines(overrides: dict[str, Any], groups: Sequence[str], prefix: str = "") -> list[str]:
    """Turns `{a: {b: 1}}` into `a.b=1`. A mapping nested any deeper stays one setting's value."""
    lines = []
    for key, value in overrides.items():
        if isinstance(value, dict) and "." not in prefix + key:
            lines += _lines(value, groups, f"{key}.")
        elif isinstance(value, dict):  # its keys join those that the setting has
            lines.append(as_line(f"++{prefix}{key}".replace("+++", "++"), value))
        else:
            lines.append(
                f"{key}={value}" if prefix + key in groups else as_line(prefix + key, value)
            )
    return lines


def _beyond_the_defaults(sections: dict[str, Any], compose: Compose) -> dict[str, Any]:
    """Leaves out what nobody has set, so that a stage's own model can bring its recipe."""
    try:
        usual = compose(["pipeline=train"], Inherited({}, {})).config.model_dump(mode="json")
    except UserError:  # the user's own defaults are incomplete
        return sections
    unset = [x for x in ("model", "optimizer", "schedule") if sections.get(x) == usual[x]]
    train = {k: x for k, x in sections.get("train", {}).items() if x != usual["train"][k]}
    return {name: x for name, x in sections.items() if name not in unset} | {"train": train}


def _job(
    name: str,
    wiring: Wiring,
    whole: Job,
    trainer: Job | None,
    compose: Compose,
    groups: Sequence[str],
) -> Job:
    """Composes one stage's job, with the whole pipeline's config as its defaults.

    A stage that takes weights from another stage also inherits the experiment of that `trainer`.
    """
    own = _lines(wiring.overrides, groups)
    sections, choices = whole.config.model_dump(mode="json"), dict(whole.choices)
    for key in "pipeline", "from_run", "input":
        del sections[key]
    if trainer:
        refuse_changes_to_stored_model(own)
        sections |= trainer.config.experiment.model_dump(mode="json")
        choices |= {k: x for k, x in trainer.choices.items() if k in Experiment.model_fields}
    if "experiment" in wiring.overrides:
        sections = {k: x for k, x in sections.items() if k not in INHERITED_WITH_WEIGHTS}
    has_own_data = any(x.startswith("dataset") for x in (*wiring.overrides, *wiring.inputs))
    if not trainer and ("model" in wiring.overrides or has_own_data):
        sections = _beyond_the_defaults(sections, compose)

    settings = dict(wiring.model_extra or {})
    placeholders = {_config_key(key): f"<{text}>" for key, text in wiring.inputs.items()}
    if wiring.use:
        lines = [f"pipeline={wiring.use}"]
        lines += [as_line(f"pipeline.{key}", x) for key, x in flattened(settings).items()]
    else:
        lines, choices["pipeline"] = [], name
        sections["pipeline"] = {"stages": {name: {"_target_": settings.pop("_target_")}}} | settings
    for key, text in placeholders.items():
        lines.append(as_line(f"++{key}" if key.startswith("pipeline.") else key, text))
    values = {
        "pipeline.allow_fallback": whole.config.pipeline.allow_fallback,
        "device.threads": whole.config.device.threads,
    }
    job = compose([*lines, *own], Inherited(sections, choices, values))
    if job.stages:
        raise UserError(f"use: {wiring.use} has several stages. Name a pipeline of one stage.")
    shown = _lines(redacted(wiring.overrides), groups)  # with references, as they were written
    return replace(job, overrides=(*whole.overrides, *shown), files=(*whole.files, *job.files))
