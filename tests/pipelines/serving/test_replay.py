"""A served program stands in for its model's code, for every built-in task."""

import jax
import pytest

from ropeway.devices import xla
from ropeway.pipelines.serving import package, replay
from ropeway.pipelines.stages.train.finishing import as_trained
from ropeway.pipelines.training.evaluation import Evaluator
from tests.support import own_tasks as own
from tests.support import texts
from tests.support.driving import TINY, assembly_of

CASES = {
    "classification": lambda: own.using(own.four_classes, own.Linear),
    "resized": lambda: f"{TINY} dataset.val_fraction=0.1 model=mlp dataset.image_size=4",
    "regression": lambda: own.using(own.two_amounts, own.Linear),
    "multilabel": lambda: own.using(own.three_labels, own.Linear),
    "segmentation": lambda: own.using(own.masks, own.Pixelwise),
    "language": lambda: f"{texts.write_prose()} {texts.SMALL_GPT}",
}


@pytest.mark.parametrize("case", CASES)
def test_a_task_scores_the_program_as_it_scores_the_model(case):
    assembly, cpu = assembly_of(CASES[case]()), xla.stand_in(1)
    task, split, weights = assembly.task, assembly.data.val, assembly.weights()
    trained = as_trained(assembly, weights, "the run")
    stored = package.exported(assembly.network, task, assembly.blueprint).serialize()
    program = jax.export.deserialize(stored)
    network, its_weights = replay.as_network(program, trained, task)
    found = Evaluator(task, cpu, network, split, 8)(its_weights, split).means
    assert found == pytest.approx(
        Evaluator(task, cpu, assembly.network, split, 8)(weights, split).means, rel=1e-5
    )
    assert replay.still_computed(program, trained, "fp32")
