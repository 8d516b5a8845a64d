"""Which task a run takes, and what it refuses."""

import inspect
import re
import tracemalloc

import numpy as np
import pytest

import ropeway
from ropeway import Examples, Source, UserError
from ropeway.conf.build import locate
from ropeway.pipelines.tasks.auto import BUILT_IN
from tests.support import own_tasks as own
from tests.support.driving import job, stage, train
from tests.support.own_tasks import using

ROWS = np.arange(120)


def given(labels, class_names=(), **options):
    """The overrides for a dataset with these labels."""
    global _source
    inputs = np.random.default_rng(0).normal(size=(len(ROWS), 3))
    _source = Source(Examples(inputs, labels), class_names, **options)
    return f"dataset._target_={__name__}.source model=mlp"


def source():
    return _source


@pytest.mark.parametrize(
    ("labels", "options", "task"),
    [
        (ROWS % 3, {}, "classification"),
        (ROWS % 3 * 10.0 - 5, {}, "classification"),
        (ROWS % 40, {}, "classification"),
        (np.array(["cat", "dog"])[ROWS % 2], {}, "classification"),
        (np.eye(3)[ROWS % 3], {}, "classification"),
        (ROWS / 7, {}, "regression"),
        (np.c_[ROWS / 7, ROWS], {}, "regression"),
        (ROWS % 3, {"task": "regression"}, "regression"),
        (np.c_[ROWS % 2, ROWS % 3 == 0], {}, "multilabel"),
    ],
)
def test_auto_takes_the_task_that_the_labels_leave_no_doubt_about(labels, options, task):
    with stage(given(labels, **options)) as built:
        assert built.plan["task"].startswith(f"{task}, as ")


@pytest.mark.parametrize(
    ("labels", "names", "overrides", "message"),
    [
        (ROWS**2 + 90_000, (), "", "could be amounts or classes. Set task=regression or task=cl"),
        (ROWS % 4 / 2, (), "", "Set task=regression or task=classification"),
        (np.where(ROWS == 9, 0.7, ROWS % 2), ("a", "b"), "", "the label 0.7, which is not a class"),
        (np.where(ROWS == 9, 0.7, ROWS % 2), (), "task=classification", "has the label 0.7"),
        (np.where(ROWS == 9, np.nan, ROWS / 7), (), "", "NaN or infinite, in row 10"),
        (ROWS % 2, ("cat", "dog"), "task=regression", "classes, such as cat"),
        (ROWS % 2, (), "task=multilabel", "needs a row of 0s and 1s"),
        (np.c_[ROWS % 2, ROWS % 3], (), "task=multilabel", "the label 2 in row 3"),
        (np.c_[ROWS % 2, (ROWS == 9) * 11], (), "", "are 0s and 1s, but row 10 has 11"),
        (ROWS % 2, (), "task=segmentation", "needs a mask"),
        (None, (), "", "has no labels"),
        (1e9 + ROWS / 7, (), "", "which float32 cannot resolve"),
        (ROWS / 7, (), "train.class_weights=balanced", "train.class_weights does not apply"),
        (ROWS / 7, (), "train.label_smoothing=0.1", "train.label_smoothing does not apply"),
        (ROWS / 7, (), "train.sampling=balanced", "train.sampling=balanced needs one class"),
        (ROWS / 7, (), "objective._target_=optax.l2_loss", "objective does not apply"),
        (ROWS / 7, (), "train.monitor=accuracy", "train.monitor=accuracy is not a metric"),
    ],
)
def test_what_would_be_a_guess_or_does_not_apply_is_refused(labels, names, overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        train(f"{given(labels, names)} {overrides}")


def test_the_plan_counts_the_labels_of_an_example():
    with stage(given(np.c_[ROWS / 7, ROWS])) as built:
        assert built.plan["dataset"].endswith("; 2 labels")


class Averaged(ropeway.Task):
    def losses(self, model, batch):
        return {"loss": model(batch["inputs"]).mean()}


class Unnamed(ropeway.Task):
    def losses(self, model, batch):
        return model(batch["inputs"])[:, 0]


class Misweighted(ropeway.Task):
    def losses(self, model, batch):
        return {"loss": ropeway.Weighted(model(batch["inputs"]), batch["labels"])}


class Demanding(ropeway.Task):
    def losses(self, model, inputs):
        return {}


class Empty(ropeway.Task):
    pass


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (Averaged, "gives loss as one number for a batch of 32"),
        (Unnamed, 'must return a dict with the entry "loss"'),
        (Misweighted, "with values of 32×3 and weights of 32"),
        (Demanding, "asks for inputs. It may name only model, batch, keys"),
        (Empty, "has no method `losses`"),
        (source, "is not a subclass of ropeway.Task"),
    ],
)
def test_a_mistake_in_a_users_task_is_named(task, message):
    with pytest.raises(UserError, match=re.escape(message)):
        train(f"{given(ROWS % 3)} task._target_={__name__}.{task.__name__}")


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_task_has_the_same_defaults_whether_it_is_named_or_chosen(name):
    config = job(f"task={name}").config.task
    parameters = inspect.signature(locate(config, "task")).parameters
    assert config.target == BUILT_IN[name]
    assert config.options == {key: parameters[key].default for key in config.options}


@pytest.mark.parametrize(
    ("overrides", "means", "said"),
    [
        ("", [5000, 0.5], "features, standardised with a mean for each of 2"),
        ("dataset.input_kind=image", [2500.25], "images, standardised with one mean"),
    ],
)
def test_each_feature_of_a_sequence_has_its_own_mean(overrides, means, said):
    with stage(f"{using(own.sequences, own.Linear)} {overrides}") as built:
        assert built.assembly.blueprint.schema.preprocessing.mean == pytest.approx(means, rel=0.03)
        assert built.plan["inputs"].startswith(said)


def grey_digits():
    from sklearn.datasets import load_digits

    return Source(Examples(load_digits().images / 16, load_digits().target))


def test_a_grey_image_keeps_its_one_mean():
    with stage(f"dataset._target_={__name__}.grey_digits model=mlp") as built:
        assert built.assembly.blueprint.schema.preprocessing.mean == pytest.approx(
            [0.305], abs=0.003
        )


def test_inputs_that_are_not_normalised_arrive_unchanged():
    with stage(f"{using(own.masks, own.Pixelwise)} dataset.normalize=false") as built:
        stored = built.batches.first()[1]["inputs"]
        found = built.assembly.network.call(lambda _, x: x, built.assembly.weights(), stored).result
    assert found.dtype == np.uint8
    np.testing.assert_array_equal(found, stored)


def many_classes():
    inputs = np.random.default_rng(0).normal(size=(20_000, 4)).astype(np.float32)
    examples = Examples(inputs, np.arange(20_000))
    return Source(examples, tuple(map(str, range(20_000))), examples, examples)


@pytest.mark.slow
def test_evaluation_does_not_keep_the_logits_of_20000_classes():
    with stage(f"{using(model=own.Linear)} dataset._target_={__name__}.many_classes") as built:
        weights, split = built.assembly.weights(), built.assembly.data.val
        built.scorer.evaluator.compile()
        tracemalloc.start()
        scores = built.scorer(weights, split)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert scores["loss"] == pytest.approx(np.log(20_000) + 0.5, abs=0.1)
    assert peak < 20_000**2 * 4 / 100  # a hundredth of all the logits
