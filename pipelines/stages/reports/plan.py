"""The plan that the user sees before an experiment runs, above all the choices Ropeway made."""

import re

import numpy as np

from ropeway.pipelines.assembly.experiment import Assembly
from ropeway.pipelines.assembly.factories import task_class
from ropeway.pipelines.data import debugging
from ropeway.pipelines.tasks.auto import Auto
from ropeway.pipelines.trained import adapters
from ropeway.pipelines.training.losses import is_sown_loss


def plan_of(assembly: Assembly, replicas: int = 1) -> dict[str, str]:
    """Returns a line of text for each heading of the plan."""
    network = assembly.network
    plan = assembly.data.plan() | {
        "inputs": _inputs(assembly),
        "task": _task(assembly),
        "model": f"{network.parameter_count:,} parameters, {network.precision}",
    }
    if graph := assembly.blueprint.graph:
        shapes = ", ".join(
            f"{k} as " * (len(graph.inputs) > 1) + x for k, x in graph.inputs.items()
        )
        plan["imported"] = f"from PyTorch, and checked against it; the module reads {shapes}"
        if graph.has_training_step:
            plan["imported"] += "; the task and the optimizer here replace its training_step"
    if pretrained := assembly.pretrained:
        phrases = (
            pretrained.origin,
            "with a new head" * assembly.start.has_new_head,
            pretrained.note,
        )
        plan["pretrained"] = "; ".join(filter(None, phrases))
    if lora := assembly.blueprint.lora:
        params, base = network.shapes.params, assembly.start.base_names
        layers, trained = len(adapters.matrices(params)), params.keys() - base
        plan["adapters"] = (
            f"rank {lora.rank} on {layers:,} layer{'s' * (layers != 1)}; "
            f"{sum(params[name].size for name in trained):,} parameters train"
        )
        if lora.tokens and (text := assembly.blueprint.schema.language):
            named = " ".join(text.tokenizer.decode([token]) for token in lora.tokens)
            plan["adapters"] += f", with the embeddings of {named[:200]}"
        if not (pretrained or assembly.trained or assembly.blueprint.graph):
            plan["adapters"] += ", and the others keep their random values"
    if teachers := assembly.experiment.teachers:
        origins = teachers | {name: x.origin for name, x in assembly.taught_by.items()}
        plan["teachers"] = "; ".join(f"{name}: {origin}" for name, origin in origins.items())
    if assembly.held_out.note:
        plan["splits"] = "; ".join(filter(None, [assembly.held_out.note, assembly.data.note]))
    if modes := debugging.describe(assembly.experiment.debug):
        plan["debugging"] = modes
    if notes := _notes(assembly, replicas):
        plan["note"] = " ".join(notes)
    return plan


def _inputs(assembly: Assembly) -> str:
    schema = assembly.blueprint.schema
    text, dataset = schema.describe(), assembly.experiment.dataset
    if dataset.scaling == "robust" and dataset.mean is None:
        text = re.sub(r"(features, standardised with \w+) mean", r"\1 median", text)
    if isinstance(like := schema.preprocessing, dict):
        return text
    has_two_axes = len(like.stored_shape) == 2 or like.stored_shape[2:] == (1,)
    is_8_bit = assembly.data.source.train.inputs.dtype == np.uint8
    is_doubtful = has_two_axes and not is_8_bit and not dataset.input_kind
    return text + "; dataset.input_kind changes that" * is_doubtful


def _task(assembly: Assembly) -> str:
    phrases = [assembly.task.describe(), f"judged by {assembly.goal.monitor}"]
    if task_class(assembly.experiment.task) is Auto:
        why = (
            "from_run's"
            if assembly.trained
            else f"as {Auto.choose(assembly.data.sample.source)[1]}"
        )
        phrases.insert(0, f"{assembly.task_name}, {why}")
    return "; ".join(filter(None, phrases))


def _notes(assembly: Assembly, replicas: int) -> list[str]:
    """Returns warnings about settings and models that may not do what the user expects."""
    notes, sown = [], assembly.summary.sown
    if added := list(filter(is_sown_loss, sown)):
        notes.append(f"The model's {', '.join(added)} is added to the loss.")
    if others := [name for name in sown if name not in added]:
        notes.append(f"The model sows {', '.join(others)}; only names that end in _loss count.")
    if "learning_rate" in assembly.experiment.optimizer.options:
        notes.append(
            "optimizer.learning_rate replaces optimizer.lr and the schedule, which train/lr still "
            "shows. To use those, remove it."
        )
    labels, blind = assembly.data.source.train.labels, assembly.augmentation.blind_to_labels()
    if blind and labels is not None and len(labels.shape) > 2:
        notes.append(f"augment.own.{blind[0]} takes no `labels`, so it must not move any pixel.")
    network, train = assembly.network, assembly.experiment.train
    if replicas > 1 and network.batch_statistics and not train.sync_batch_norm:
        notes.append(
            "train.sync_batch_norm=false changes the experiment: each device normalises its own "
            f"{train.microbatch_size // replicas} examples, so the number of devices matters."
        )
    if train.allow_inexact and replicas * train.accumulate > 1:
        notes.append(
            "With train.allow_inexact=true, a loss that mixes examples, or a model's own random "
            "numbers, may give another result than on one device."
        )
    return notes
