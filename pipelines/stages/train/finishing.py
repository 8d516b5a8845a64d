"""The end of a training run, which chooses the final weights, tests them and stores them."""

import json
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from ropeway.conf.nested import is_users_target
from ropeway.devices.jax_internals import InconclusiveDimensionOperation
from ropeway.devices.target import Target, size_in_bytes
from ropeway.errors import UserError
from ropeway.pipelines.assembly.experiment import Assembly
from ropeway.pipelines.assembly.factories import make_early_stopping
from ropeway.pipelines.assembly.frozen import FrozenEncoders
from ropeway.pipelines.assembly.programs import Programs
from ropeway.pipelines.data.seen import Seen
from ropeway.pipelines.data.splits import Split
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.serving import package
from ropeway.pipelines.stages import reports
from ropeway.pipelines.stages.reports import importance, rivals
from ropeway.pipelines.tasks.task import Facts, Predictions, Task
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.trained import weights_file
from ropeway.pipelines.trained.base import sha256
from ropeway.pipelines.trained.blueprint import as_stored
from ropeway.pipelines.trained.model import Trained
from ropeway.pipelines.trained.probe import Prober
from ropeway.pipelines.training.loop import Progress, require_finite
from ropeway.pipelines.training.programs import Trainer
from ropeway.pipelines.training.state import Arrays, Weights

_SAMPLED_EXAMPLES = 64  # for the ranges of a probe's noise
_LARGEST_PROBED = 2**27  # bytes of weights


def test_and_store(
    run: Run,
    frozen: FrozenEncoders,
    target: Target,
    progress: Progress,
    results: dict[str, float],
    rivals_outputs: Callable[[], Arrays],
    inherited: Facts,
) -> dict[str, float]:
    """Tests the best or last weights, and logs them with their reports and their served model.

    Returns `results` with the scores added. `inherited` are another run's facts, whose calibration
    is kept if there is no validation split.
    """
    best, assembly = progress.best, frozen.assembly
    trainer = Programs(assembly, target).trainer()
    weights = trainer.to_host(trainer.eval_weights())
    if not weights.are_finite():
        require_finite(math.nan, "A weight", progress.step)
    # Comparing sharded replicas would gather all shards. That is done only if the model has
    # statistics other than batch norm's, as nothing else can drift apart there.
    if target.info.replicas > 1 and (assembly.network.own_statistics or not target.info.sharding):
        _compare_replicas(run, trainer, target)
    run.tags({"weights.step": best.step if best else progress.step})
    if best:
        monitor, weights = assembly.goal.monitor, best.weights
        rule = make_early_stopping(assembly.experiment.train, assembly.task, assembly.goal)
        why = "the last" if rule.keeps_last else f"the best by val/{monitor}"
        terminal.say(f"Keeping the weights of step {best.step:,}, {why}.")
        if (first := run.history()[f"val/{monitor}"].get(0)) is not None:
            change = " to ".join(map(terminal.cell, (first, best.scores[monitor])))
            terminal.say(f"Training took val/{monitor} from {change}.")
        results = results | {f"best/val/{name}": score for name, score in best.scores.items()}
    words = assembly.cached("models", "bag of words", partial(rivals.bag_of_words, assembly))
    unfrozen = Programs(frozen.plain, target)
    importance.report(run, frozen.plain, lambda split: unfrozen.scorer()(weights, split))
    assembly = _calibrated(assembly, target, weights, inherited)
    programs = Programs(assembly, target)
    if assembly.data.test:
        results = results | reports.report_split(
            run, "test", assembly.data, programs.scorer(), weights
        )
        require_finite(results["test/loss"], "The test loss", progress.step)
    if assembly.blueprint.schema.text:
        reports.show_worst_texts(run)
    results = results | reports.baselines(assembly.task, assembly.data, "val", "test") | words

    def predict(split: Split) -> Predictions:
        return programs.predictor()(weights, split)

    results |= rivals.of_a_table(frozen.plain, rivals_outputs(), results, predict, assembly.task)
    run.metrics(results, progress.step)
    run.tags(weights_file.save(as_trained(assembly, weights, run.name), run.artifact))
    _log_served_model(run, assembly)
    reports.draw_curves(run, assembly.goal, best.step if best else None)
    return results


def as_trained(assembly: Assembly, weights: Weights, origin: str) -> Trained:
    """Returns the model that training on this data has made, with the evidence of it."""
    blueprint, train, probe = assembly.blueprint, assembly.data.train, None
    parts = [blueprint.task] if blueprint.graph else [blueprint.model, blueprint.task]
    # A probe takes a copy of the model on the host, and only the user's code can be edited.
    if size_in_bytes(weights) < _LARGEST_PROBED or any(is_users_target(x.target) for x in parts):
        name = "prober", json.dumps(assembly.calibration)
        prober = assembly.cached("models", name, lambda: Prober(blueprint, assembly.network))
        sample = np.linspace(0, len(train) - 1, _SAMPLED_EXAMPLES, dtype=int)
        probe = prober.probe(weights, train.take(sample))
    earlier = assembly.pretrained.seen if assembly.pretrained else None
    seen = assembly.cached("models", "seen", lambda: Seen.of(assembly.data, earlier))
    return Trained(blueprint, weights.arrays, origin, assembly.start.base_names, probe, seen)


def _calibrated(assembly: Assembly, target: Target, weights: Weights, inherited: Facts) -> Assembly:
    """Returns the assembly with its task calibrated on the validation split, if the task asks."""
    task, split = assembly.task, assembly.data.val
    if not split or type(task).calibrate is Task.calibrate:
        return replace(assembly, calibration=inherited) if inherited else assembly
    if not (facts := task.calibrate(Programs(assembly, target).evaluator()(weights, split))):
        return assembly
    calibrated = replace(assembly, calibration=as_stored(facts))
    terminal.say(f"Calibrated on the validation split: {calibrated.task.describe() or facts}.")
    return calibrated


def _log_served_model(run: Run, assembly: Assembly) -> None:
    """Logs the model for MLflow to serve, or warns that it cannot be served."""
    network, task, blueprint = assembly.network, assembly.task, assembly.blueprint
    try:
        export = partial(package.exported, network, task, blueprint)
        program = assembly.cache.get("models", (network, repr(blueprint)), export)
    # Export fails for a model that calls back to the host, or a task that cannot predict.
    except (UserError, ValueError, NotImplementedError, InconclusiveDimensionOperation) as error:
        run.tags({"model.error": error})
        terminal.warn(f"This model cannot be served, so only its weights are kept: {error}")
        return
    with run.artifact(package.FOLDER) as folder:
        package.write(folder, program, network, blueprint, task, run.journal.artifacts)
    run.model(package.FOLDER)


def _compare_replicas(run: Run, trainer: Trainer, target: Target) -> None:
    """Records whether all replicas, on all hosts, hold the same weights."""
    program, info = trainer.program, target.info
    local = (program.read(index).weights for index in range(len(info.own_replicas)))
    # Hosts can agree only on the maximum of integers, so each hash becomes an integer.
    hashes = [int(sha256(weights)[:15], 16) for weights in local]
    largest, negated_smallest = program.agree(max(hashes), -min(hashes))
    identical = largest == -negated_smallest
    run.tags({"parallel.replicas_identical": str(identical).lower()})
    if identical:
        terminal.say(f"The {info.replicas} replicas hold identical weights.")
    else:
        terminal.warn("The replicas' weights differ. The first replica's are kept.")
