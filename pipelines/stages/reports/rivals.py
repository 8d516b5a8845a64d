"""The scores of simpler models on a run's own splits: a bag of words, a linear model and trees."""

import importlib.metadata
import math
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ropeway import arguments
from ropeway.devices.target import on_host
from ropeway.interpreter import python_command
from ropeway.pipelines.assembly.experiment import Assembly
from ropeway.pipelines.data import rivals
from ropeway.pipelines.data.fields.row import CODES, FEATURES
from ropeway.pipelines.data.fields.values import fields_of
from ropeway.pipelines.data.splits import Dataset, Split
from ropeway.pipelines.data.words import BagOfWords
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.system.hashes import digest
from ropeway.pipelines.tasks.classification import Classification
from ropeway.pipelines.tasks.regression import Regression
from ropeway.pipelines.tasks.task import Evaluation, PerExample, Predictions, Task, Total
from ropeway.pipelines.training.state import Arrays

_NAMES = {"linear": "a linear model", "trees": "boosted trees"}
_TASKS = ("classification", "multilabel", "regression")
_FEWEST_ROWS, _MOST_ROWS, _MOST_VALUES = 2000, 100_000, 20_000_000  # rows × features × outputs
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
# A clear win is a lead of so much in the first of these metrics, by so many standard errors.
_JUDGES, _CLEAR_LEAD, _BEYOND_CHANCE = ("r2", "roc_auc", "average_precision", "accuracy"), 0.01, 2


@contextmanager
def fitting(assembly: Assembly) -> Iterator[Callable[[], Arrays]]:
    """Starts to fit a table's rivals, and yields a function that waits for their outputs."""
    data = assembly.data
    if not (_has_rivals(assembly) and data.source.schema.is_a_table):
        yield dict
        return
    known, scored = _splits(data)
    if not (width := sum(x.shape[1] for x in _arrays(data, scored.select(slice(0))))):
        yield dict
        return
    given = assembly.task_name, str(size := assembly.blueprint.output_size)
    code = Path(rivals.__file__).read_text("utf-8"), importlib.metadata.version("scikit-learn")
    key = digest([data.part_hashes, repr(data.source.schema.columns), given, code])
    if (found := rivals.entry(key).find(_outputs_in)) is not None:
        yield found.copy
        return
    share = np.clip(_MOST_VALUES / width / size, _FEWEST_ROWS, _MOST_ROWS) / sum(map(len, known))
    known = [x.at_most(math.ceil(share * len(x))) for x in known]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        _write(folder / rivals.GIVEN_FILE, assembly, known, scored)
        process = subprocess.Popen(
            python_command(f"{rivals.__name__}:answer", str(folder), key, *given),
            env=os.environ | _ONE_THREAD,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        )
        stack.enter_context(process)
        stack.callback(process.kill)

        def outputs() -> Arrays:
            cause = process.communicate()[1].decode(errors="replace").strip().rpartition("\n")[2]
            if not process.returncode:
                return _outputs_in(folder)
            terminal.warn(f"The rivals could not be fitted: {cause or 'their process was ended'}")
            return {}

        yield outputs


def of_a_table(
    assembly: Assembly,
    outputs: Arrays,
    ours: dict[str, float],
    predict: Callable[[Split], Predictions],
    our_task: Task,
) -> dict[str, float]:
    """Returns the rivals' scores, such as `baseline/trees/test/r2`, and says if one wins clearly.

    `ours` are the run's results. `assembly` has its task as it was before any calibration.
    """
    task, split, results, leads = assembly.task, _splits(assembly.data)[1], dict[str, float](), {}
    name = "test" if assembly.data.test else "val"
    for rival, found in outputs.items():
        if isinstance(task, Classification) and len(task.offsets):
            found = found - task.offsets  # so that it decides as the classes' weights ask
        scores = _scores(task, _evaluation(task, found, split))
        results |= {f"baseline/{rival}/{name}/{metric}": x for metric, x in scores.items()}
        judge = next(filter(scores.__contains__, _JUDGES))
        own = ours[f"test/{judge}" if name == "test" else f"best/val/{judge}"]
        if scores[judge] - own >= _CLEAR_LEAD:
            leads[rival] = scores[judge], own, judge, found
    for rival in sorted(leads, key=lambda x: -leads[x][0]):
        score, own, judge, found = leads[rival]
        with on_host():
            theirs = jax.device_get(task.predict(jnp.asarray, _as_the_models(task, found)))
        gains = _errors(our_task, split, predict(split)) - _errors(task, split, theirs)
        if gains.mean() > _BEYOND_CHANCE * gains.std() / math.sqrt(len(gains)):
            terminal.say(
                f"This model is clearly beaten by {_NAMES[rival]}: {name} {judge} "
                f"{terminal.cell(own)} against {terminal.cell(score)}."
            )
            break
    return results


def bag_of_words(assembly: Assembly) -> dict[str, float]:
    """Returns the scores of a linear model of the words, such as `baseline/words/test/accuracy`.

    Like the run's own model, it is fitted on the training split and chosen on the validation split.
    """
    data, blueprint, goal = assembly.data, assembly.blueprint, assembly.goal
    if not (blueprint.schema.text and _has_rivals(assembly)):
        return {}
    task = blueprint.make_task()

    def scores(model: Callable[[Split], np.ndarray], split: Split) -> dict[str, float]:
        found = _scores(task, _evaluation(task, model(split), split))
        return {k: x for k, x in found.items() if k != "brier"}  # its margins are no probabilities

    def merit(model: Callable[[Split], np.ndarray]) -> float:
        found = scores(model, data.val)
        name = goal.monitor if goal.monitor in found else goal.headline
        return found[name] * (1 if goal.directions[name] == "max" else -1)

    fits = BagOfWords(data, blueprint.output_size).fits(is_for_amounts=isinstance(task, Regression))
    model = max(fits, key=merit) if data.val else next(fits)
    if data.val:
        facts = blueprint.facts | task.calibrate(_evaluation(task, model(data.val), data.val))
        task = replace(blueprint, facts=facts).make_task()
    return {
        f"baseline/words/{name}/{metric}": score
        for name in ("val", "test")
        if (split := data.splits[name])
        for metric, score in scores(model, split).items()
    }


def _has_rivals(assembly: Assembly) -> bool:
    experiment, data = assembly.experiment, assembly.data
    is_wanted = experiment.train.rivals and not (experiment.debug.quick or experiment.debug.overfit)
    is_read = not data.source.train.is_unread
    return bool(is_wanted and is_read and assembly.task_name in _TASKS and (data.val or data.test))


def _splits(data: Dataset) -> tuple[list[Split], Split]:
    """Returns the splits that a table's rivals are fitted on, and the one that scores them."""
    *known, scored = filter(None, data.splits.values())
    return known, scored


def _arrays(data: Dataset, split: Split) -> tuple[np.ndarray, np.ndarray]:
    """Returns the features and the codes of a split's plain columns, each [rows, any number]."""
    inputs, schema = fields_of(split.examples.inputs), data.source.schema
    is_lone = "inputs" in inputs and len(inputs) == 1 and not schema.text
    features, codes = inputs.get("inputs" if is_lone else FEATURES), inputs.get(CODES)
    absent = np.zeros((len(split), 0), np.int32)
    return (
        absent if features is None else np.nan_to_num(features[split.rows].astype(np.float32)),
        absent if codes is None else codes[split.rows],
    )


def _write(file: Path, assembly: Assembly, known: list[Split], scored: Split) -> None:
    arrays = zip(*map(partial(_arrays, assembly.data), [*known, scored]), strict=True)
    features, codes = map(np.concatenate, arrays)
    has_classes = assembly.task_name == "classification"
    labels = np.concatenate([x.classes if has_classes else x.labels for x in known])
    weights = np.concatenate([x.weights for x in known])
    np.savez(file, features=features, codes=codes, labels=labels, weights=weights)


def _outputs_in(folder: Path) -> Arrays:
    with np.load(folder / rivals.OUTPUTS_FILE) as outputs:
        return dict(outputs)


def _as_the_models(task: Task, outputs: np.ndarray) -> np.ndarray:
    """Returns a rival's outputs as a model would give them, which standardises amounts."""
    standard = (outputs - task.mean) / task.std if isinstance(task, Regression) else outputs
    return standard.astype(np.float32)


def _errors(task: Task, split: Split, predictions: Predictions) -> np.ndarray:
    """Returns each example's weighted squared error, of its amounts or its probabilities."""
    true, said = (
        np.reshape(x, (len(split), -1)) for x in task.metric_arguments(split, predictions)
    )
    true = true == np.arange(said.shape[1]) if isinstance(task, Classification) else true
    units = task.std if isinstance(task, Regression) else 1
    return split.weights * np.square((said - true) / units).sum(axis=1)


def _evaluation(task: Task, outputs: np.ndarray, split: Split) -> Evaluation:
    """Returns what a built-in task's losses give for the outputs of a model on the host."""

    def entries(outputs: jax.Array, labels: jax.Array) -> dict[str, Any]:
        batch = {"inputs": outputs, "labels": labels}
        offered = {"model": jnp.asarray, "batch": batch, "training": False, "label_smoothing": 0}
        return dict(arguments.call(task.losses, **offered))

    with on_host():
        found = jax.device_get(jax.jit(entries)(_as_the_models(task, outputs), split.labels))
    plain = {name: x for name, x in found.items() if isinstance(x, np.ndarray)}
    return Evaluation(
        split,
        {name: float(np.average(x, weights=split.weights)) for name, x in plain.items()},
        {name: split.weights @ x.values for name, x in found.items() if isinstance(x, Total)},
        {name: np.asarray(x.values) for name, x in found.items() if isinstance(x, PerExample)},
    )


def _scores(task: Task, evaluation: Evaluation) -> dict[str, float]:
    scores = evaluation.means | task.scores(evaluation)
    return {name: float(scores[name]) for name in task.directions}
