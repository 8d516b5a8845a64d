import re

import pytest
from omegaconf import OmegaConf

from ropeway.conf.composer import Composer
from ropeway.conf.inherited import Inherited
from ropeway.conf.overrides import grid, parse, with_text_quoted
from ropeway.errors import UserError
from ropeway.pipelines.assembly.batching import make_batches
from tests.support.driving import assembly_of, composer, job


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model=lenet", "model=lenet is not an option. Did you mean lenet5?"),
        ("device=CPU", "Did you mean cpu?"),
        ("device=null", "device=null is not an option"),
        ("optimiser=adam", "Did you mean optimizer?"),
        ("train.epoch=3", "Did you mean train.epochs?"),
        ("lr=0.1", "Did you mean optimizer.lr?"),
        ("optimizer.learning_rate=0.1", "Did you mean optimizer.lr?"),
        ("+train.epoch=3", "Did you mean train.epochs?"),
        ("train.epochs=many", "train.epochs=many should be a valid integer"),
        ("train.batch_size=0", "train.batch_size=0 should be greater than or equal to 1"),
        ("optimizer.lr=nan", "optimizer.lr=nan should be a finite number"),
        ("dataset.val_fraction=1", "dataset.val_fraction=1 should be less than 1"),
        ("train.precision=fp8", "should be 'fp32', 'tf32', 'bf16' or 'fp16'"),
        ("dataset=idx", "dataset.path has no default"),
        ("seed=1,2", "Add -m to sweep"),
        ("seed=(", "Cannot read seed=("),
        ("device.fallback=[cpuu]", "Did you mean cpu?"),
        ("tracking.uri=mlruns", "tracking.uri=mlruns is not a tracking store"),
        ("tracking.run_name=a/b", "may hold only letters, digits and ._-"),
    ],
)
def test_a_mistake_names_the_setting_and_the_fix(overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        job(overrides)


@pytest.mark.slow
def test_every_shipped_option_passes_the_schema():
    for group, options in composer().groups.items():
        for option in options:
            overrides = [f"{group}={option}"]
            if OmegaConf.is_missing(composer().tree(overrides).settings.dataset, "path"):
                overrides.append("dataset.path=data")
            overrides += ["model.model_name=resnet18"] * (option == "timm")
            chosen = "lenet5" if (group, option) == ("model", "auto") else option
            assert composer().job(overrides).choices[group] == chosen


def test_a_typo_in_a_users_yaml_is_found(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("# @package _global_\ntrain: {epocs: 3}\n")
    with pytest.raises(
        UserError, match=r"train\.epocs is not a setting\. Did you mean train\.epochs"
    ):
        Composer(extra_folder=str(tmp_path)).job(["experiment=mine"])


def test_epochs_on_the_command_line_beat_a_recipes_steps():
    assert job("experiment=quickstart_mlp").config.train.steps == 1000
    assert job("experiment=quickstart_mlp train.epochs=2").config.train.steps is None


@pytest.mark.parametrize(("fewest", "steps"), [("null", 8), (7, 8), (9, 12)])
def test_small_data_gets_whole_epochs_until_it_has_the_fewest_steps(fewest, steps):
    small = "dataset=synthetic dataset.train_size=16 dataset.val_fraction=0 model=mlp"
    settings = f"{small} train.batch_size=4 train.epochs=2 train.min_steps={fewest}"
    assert make_batches(assembly_of(settings)).total_steps == steps


def test_epochs_on_the_command_line_beat_a_recipes_fewest_steps():
    transfer = "experiment=transfer dataset.path=x"
    assert {x.job.config.train.min_steps for x in job(transfer).stages.values()} == {40}
    assert job(f"{transfer} train.epochs=1").config.train.min_steps is None


def test_another_dataset_keeps_a_recipes_preprocessing_and_drops_its_own_settings():
    dataset = job("experiment=resnet_block dataset=digits").config.dataset
    assert (dataset.options, dataset.mean) == ({}, (0,))


def test_a_stored_config_replaces_defaults_and_yields_to_overrides():
    stored = job("dataset=synthetic dataset.classes=3 seed=7").config.model_dump(mode="json")
    del stored["dataset"]["limit"]  # as if that setting were newer than the run
    inherited = Inherited({k: stored[k] for k in ("dataset", "seed")}, {"dataset": "synthetic"})
    composed = composer().job(["dataset.test_size=5"], inherited)
    assert (composed.config.seed, composed.choices["dataset"]) == (7, "synthetic")
    assert composed.config.dataset.options.items() >= {"classes": 3, "test_size": 5}.items()
    assert composer().job(["dataset=digits"], inherited).config.dataset.options == {}


@pytest.mark.parametrize(
    "text", ["~/data", "données", "12e45", "a b", "it's", "a,b", "x=(1)", "C:\\"]
)
def test_paths_and_runs_stay_text(text):
    for key in "dataset.path", "from_run":
        assert parse(with_text_quoted(f"{key}={text}", sweeping=False)).value() == text


def test_a_grid_has_every_combination():
    assert grid(["a=1,2", "b=[1,2]", "+c=range(2)"]) == [
        ["a=1", "b=[1,2]", "+c=0"],
        ["a=1", "b=[1,2]", "+c=1"],
        ["a=2", "b=[1,2]", "+c=0"],
        ["a=2", "b=[1,2]", "+c=1"],
    ]


def test_an_endless_grid_is_refused():
    with pytest.raises(UserError, match="more than 10,000 trials"):
        grid(["seed=range(1000000000000)"])


def test_yaml_is_read_once(tmp_path):
    (tmp_path / "optimizer").mkdir()
    file = tmp_path / "optimizer/mine.yaml"
    file.write_text("_target_: optax.sgd\nlr: 0.5\n")
    own = Composer(extra_folder=str(tmp_path))
    own.job(["optimizer=mine", "seed=1"])
    file.write_text("broken: [")
    assert own.job(["optimizer=mine", "seed=2"]).config.optimizer.lr == 0.5


@pytest.mark.slow
def test_timm_names_the_tag_of_its_usual_weights_unless_the_user_does():
    def source(overrides):
        return job(f"model=timm model.pretrained=true {overrides}").config.model.source

    assert source("model.model_name=resnet18") == "timm/resnet18.a1_in1k"
    assert source("model.model_name=resnet18.tv_in1k") == "timm/resnet18.tv_in1k"
    assert source("model.model_name=resnet18 model.usual_weights=me/mine") == "me/mine"
