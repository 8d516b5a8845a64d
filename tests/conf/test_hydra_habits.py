"""What a Hydra user types either works as Hydra's documents say, or is answered by name."""

import functools
import importlib.metadata
import re
import shlex
from pathlib import Path

import jax
import pytest

from ropeway.conf.build import build
from ropeway.conf.composer import Composer
from ropeway.conf.overrides import dimensions, swept_values, with_text_quoted
from ropeway.conf.schema import Component
from ropeway.errors import UserError
from ropeway.pipelines.launch import commands
from ropeway.pipelines.tracking import identity
from tests.support.driving import TINY, job, ropeway, runs, stage, train
from tests.support.own import PLAIN

GLOBAL = "# @package _global_\n"
SWEEPER = (
    GLOBAL + "hydra:\n  sweeper:\n    params:\n      seed: range(2)\n      optimizer.lr: 0.1,0.2\n"
)


def write(name, text):
    (file := Path("conf", name)).parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


def composed(overrides, **options):
    lines = [with_text_quoted(line, sweeping=False) for line in shlex.split(overrides)]
    return Composer(**options).job(lines)


def trials(overrides):
    return [
        x.config for x in commands.sweep(Composer(), shlex.split(overrides)).space.known.values()
    ]


def test_a_projects_option_wins_over_a_shipped_one_and_loses_to_a_given_folder(capsys):
    write("model/mlp.yaml", "_target_: mine.Net")
    write("model/wide.yaml", "defaults: [mlp]")
    write("../given/model/mlp.yaml", "_target_: given.Net")
    for overrides in "model=mlp", "model=wide":
        assert composed(overrides).config.model.target == "mine.Net"
    assert composed("model=mlp", extra_folder="given").config.model.target == "given.Net"
    write("optimizer/momentum.yaml", "_target_: optax.sgd\nlr: 0.75")
    assert composed("").config.optimizer.lr == 0.75
    assert capsys.readouterr().err == ""


def test_a_projects_base_config_is_named_once_and_ignored(capsys):
    write("config.yaml", "seed: 3")
    assert [x.seed for x in trials("model=mlp,lenet5")] == [0, 0]
    assert capsys.readouterr().err.count("conf/config.yaml is not used") == 1
    write("mine.yaml", "defaults: [config, _self_]\ntrain: {epochs: 3}")
    config = composed("", name="mine").config
    assert (config.seed, config.train.epochs) == (0, 3)


@pytest.mark.slow
def test_debug_is_chosen_by_the_command_or_by_an_experiment():
    def modes(overrides):
        return [name for name, is_on in composed(overrides).config.debug if is_on]

    write("experiment/a.yaml", GLOBAL + "defaults: [/debug: nans]")
    write("experiment/b.yaml", GLOBAL + "debug: {quick: true}")
    write("experiment/c.yaml", GLOBAL + "defaults: [override /debug: nans]")
    assert (modes("experiment=a"), modes("experiment=a +debug=quick")) == (["nans"], ["quick"])
    assert (modes("experiment=b debug=none"), modes("debug=[quick,nans]")) == (
        [],
        ["quick", "nans"],
    )
    assert composed("experiment=quickstart_mlp debug=overfit").config.train.steps == 300
    with pytest.raises(UserError, match="without override"):
        composed("experiment=c")


def test_sweeper_params_are_swept_and_the_command_line_wins(capsys):
    write("experiment/grid.yaml", SWEEPER)
    points = [(x.seed, x.optimizer.lr) for x in trials("experiment=grid")]
    assert points == [(0, 0.1), (0, 0.2), (1, 0.1), (1, 0.2)]
    points = [(x.seed, x.optimizer.lr) for x in trials("experiment=grid seed=7 optimizer.lr=1,2")]
    assert (points, capsys.readouterr().err) == ([(7, 1), (7, 2)], "")
    commands.single(Composer(), ["experiment=grid", "seed=1"])
    assert "hydra.sweeper.params sweeps optimizer.lr only with -m" in capsys.readouterr().err
    with pytest.raises(UserError, match="a file that the sweep itself chooses"):
        trials("experiment=grid,lenet_mnist")


@pytest.mark.slow
def test_the_mode_multirun_stands_for_the_flag():
    write("experiment/grid.yaml", SWEEPER + "  mode: MULTIRUN\n")
    shown = ropeway(f"experiment=grid {TINY} model=mlp pipeline.dry_run=true").stdout
    assert "seed=1 optimizer.lr=0.2" in shown


def test_of_two_overrides_of_one_key_the_later_wins():
    assert [x.seed for x in trials("seed=0,1 seed=2,3")] == [2, 3]
    assert [x.seed for x in trials("seed=0,1 seed=5")] == [5]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("hydra.run.dir=here", "hydra.run.dir has no effect.*tracking.dir"),
        ("hydra.sweep.subdir=x", "hydra.sweep.subdir has no effect"),
        ("hydra.runtime.output_dir=x", "hydra.runtime.output_dir has no effect"),
        ("hydra.job.chdir=true", "hydra.job.chdir has no effect"),
        ("hydra.job.name=mine", "tracking.run_name"),
        ("hydra.verbose=true", "hydra.verbose has no effect"),
        ("hydra/job_logging=stdout", "hydra.job_logging has no effect"),
        ("hydra.sweeper.max_batch_size=2", "sweep.workers"),
        ("+hydra.callbacks.a._target_=mine.A", "hydra.callbacks has no effect"),
        ("hydra.help.app_name=x", "hydra.help.app_name has no effect"),
        ("hydra.job.chdir=false hydra.mode=RUN", "^$"),
    ],
)
def test_a_hydra_setting_without_effect_is_named(overrides, words, capsys):
    composed(overrides)
    assert re.search(words, capsys.readouterr().err)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("hydra/launcher=joblib", "Use launcher=local"),
        ("hydra/sweeper=optuna", "Use sweep=grid"),
        ("hydra.launcher._target_=a.B", "does not use hydra.launcher"),
        ("+hydra.job.env_set.A=1", "Set the variable in the shell"),
        ("tracking.dir=${hydra:runtime.output_dir}/o", r"tracking.dir: .*output_dir} has no value"),
        ("+vars.a=${hydra:run.dir}/a", r"vars.a: .*run.dir} has no value.*run\.artifact"),
        ("+vars.a=${hydra:run.dir} hydra.run.dir=here", "has no value"),
        ("+vars.a=${hydra:sweep.dir}", "has no value"),
        ("+vars.a=${hydra:sweep.subdir}", r"run\.artifact"),
        ("+vars.a=${hydra:output_subdir}", "has no value"),
        ("+vars.a=${hydra:run}", "has no value"),
        ("seed=${hydra:job.num}", "sweep.number"),
        ("tracking.run_name=${hydra:job.nmae}", "--cfg hydra"),
        ("tracking.dir=${hydra:mode}", "has no value"),
        ("+hydra.job.env_copy=[NO_SUCH_VARIABLE]", "Hydra cannot apply"),
        ("+width=3", r"\+vars.width="),
        ("vars.width=3", r"\+vars.width="),
        ("tracking.tags.host=a", "a tag of Ropeway's own"),
        ("tracking.tags.device.actual=gpu", "has a dot"),
    ],
)
def test_what_cannot_be_followed_is_refused_with_the_equivalent(overrides, words):
    with pytest.raises(UserError, match=words):
        composed(overrides)


def test_hydras_resolver_gives_each_trial_its_own_values_and_all_one_time():
    asked = "+vars.a=${hydra:runtime.choices.model} +vars.b=${hydra:job.override_dirname} "
    asked += "+vars.c=${hydra:runtime.cwd} +vars.d=${now:%f}"
    found = [x.vars for x in trials(f"{asked} seed=0,1 model=mlp,lenet5")]
    assert [x["a"] for x in found] == ["mlp", "lenet5"] * 2
    assert found[3]["b"].endswith(",model=lenet5,seed=1")
    assert {x["c"] for x in found} == {str(Path.cwd())}
    assert len({x["d"] for x in found}) == 1


def test_glob_sweeps_the_options_that_fit():
    def options(line):
        return [x.partition("=")[2] for (x,) in commands.sweep(Composer(), [line]).space.known]

    assert options("optimizer=glob(*)") == ["adam", "adamw", "momentum", "sgd"]
    assert options("model=glob(resnet*,exclude=[*50,*block])") == ["resnet18", "resnet20"]
    for line, words in ("seed=glob(*)", "seed is none"), ("model=glob(x*)", "fits no option"):
        with pytest.raises(UserError, match=words):
            options(line)


@pytest.mark.parametrize(
    ("sweep", "values"),
    [
        ("sort(range(16,50,16),reverse=true)", [48, 32, 16]),
        ("sort(sweep=range(50,16,-16))", [18, 34, 50]),
        ("sort(range(1,4))", [1, 2, 3]),
        ("sort(range(0.1,0.8,0.3),reverse=true)", [0.7, 0.4, 0.1]),
        ("sort(3,1,2,reverse=true)", [3, 2, 1]),
    ],
)
def test_sorting_a_sweep_keeps_its_values(sweep, values):
    assert swept_values(f"a={sweep}") == [f"a={x}" for x in values]


def test_a_search_spans_a_sorted_range_as_it_does_the_range():
    sorted_one = dimensions(["a=sort(range(16,50,16),reverse=true)"])
    assert sorted_one == dimensions(["a=range(16,50,16)"])


@pytest.mark.slow
def test_an_optimizer_with_partial_trains_as_the_shipped_one():
    write(
        "optimizer/mine.yaml", "_target_: optax.adam\n_partial_: true\nlr: 0.001\nweight_decay: 0"
    )
    common = f"{TINY} model=mlp train.steps=3"
    ours = train(f"{common} optimizer=adam").tags["weights.sha256"]
    assert train(composed(f"{common} optimizer=mine")).tags["weights.sha256"] == ours


def test_nested_targets_are_built_as_by_hydras_instantiate():
    from hydra.utils import instantiate

    fraction = {"_target_": "fractions.Fraction", "_args_": [1, 4]}
    settings = {
        "_target_": "tests.support.own.keywords",
        "_convert_": "all",
        "one": fraction,
        "many": [1, {"deep": fraction}],
        "unbuilt": {
            "_target_": "tests.support.own.keywords",
            "_recursive_": False,
            "inner": fraction,
        },
        "later": {"_target_": "jax.nn.leaky_relu", "_partial_": True, "negative_slope": 0.5},
    }
    ours, hydras = build(Component(**settings), "x"), instantiate(settings)
    assert isinstance(later := ours.pop("later"), functools.partial)
    assert later(-2.0) == hydras.pop("later")(-2.0) == jax.nn.leaky_relu(-2.0, 0.5)
    assert ours == hydras
    assert identity.targets({"model.many": settings["many"]}) == ("fractions.Fraction",)


def test_a_function_with_partial_is_a_callback():
    stop = "+callbacks.a={_target_:tests.support.own.stop_from,_partial_:true,step:10}"
    assert train(f"{TINY} model=mlp train.log_every=1 {stop}").tags["stopped_early_at"] == "10"


def test_vars_feed_other_settings_and_can_be_swept():
    write("experiment/v.yaml", GLOBAL + "vars: {size: 8}\ntrain: {batch_size: '${vars.size}'}")
    assert [x.train.batch_size for x in trials("experiment=v vars.size=16,64")] == [16, 64]
    unused = [identity.settings(x) for x in trials("+vars.unused=1,2")]
    assert unused[0] == unused[1]


def test_the_command_lines_tags_join_a_files():
    write("experiment/t.yaml", GLOBAL + "tracking: {tags: [dev, old]}")
    typed = "tracking.tags=[new] tracking.tags.v=1.10 tracking.tags={a:2} tracking.tags.old=null"
    tags = composed(f"experiment=t {typed}").config.tracking.tags
    assert tags == {"dev": "true", "new": "true", "v": "1.10", "a": "2"}


@pytest.mark.parametrize("text", ["train: {epochs: 3}", "defaults: [override /dataset: mnist]"])
def test_an_experiment_without_its_package_line_is_told_of_it(text):
    write("experiment/bare.yaml", text)
    with pytest.raises(UserError, match=r"experiment/bare\.yaml .* `# @package _global_`"):
        composed("experiment=bare")


def test_a_list_of_options_and_a_nested_group_are_composed():
    for name in "a", "b":
        write(f"callbacks/{name}.yaml", f"{name}: {{_target_: mine.{name}}}")
    write("vars/size/big.yaml", "width: 9")
    config = composed("+callbacks=[a,b] +vars/size=big").config
    assert (list(config.callbacks), config.vars) == (["a", "b"], {"size": {"width": 9}})


@pytest.mark.parametrize("file", ["conf/model/mine.yml", "configs/model/mine.yaml"])
def test_a_file_that_hydra_does_not_find_is_named(file):
    Path(file).parent.mkdir(parents=True)
    Path(file).touch()
    with pytest.raises(UserError, match=file):
        composed("model=mine")


def test_the_version_is_ropeways():
    assert ropeway("--version").stdout == f"Ropeway {importlib.metadata.version('ropeway')}\n"


@pytest.mark.slow
def test_mlflows_variable_chooses_the_experiment_unless_one_is_typed(mlflow, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "the team's")
    assert job("tracking.experiment=typed").config.tracking.experiment == "typed"
    output = ropeway("pipeline=audit", env={"MLFLOW_RUN_ID": "1"})
    assert "the team's, from MLFLOW_EXPERIMENT_NAME" in output.stdout
    assert "MLFLOW_RUN_ID has no effect" in output.stderr
    assert (len(runs(mlflow, "the team's")), runs(mlflow)) == (1, [])


def test_head_freeze_names_the_body_in_both_stages():
    def model(overrides, name):
        return job(f"pipeline=finetune {overrides}").stages[name].job.config.model

    assert (model("", "head").freeze, model("", "all").lr_scale) == (("body",), {"body": 0.005})
    own = "pipeline.head_freeze=[conv,*wise]"
    assert model(own, "head").freeze == ("conv", "*wise")
    assert model(own, "all").lr_scale == {"conv": 0.005, "*wise": 0.005}
    assert model(own, "all").freeze == ("*.norm",)
    with (
        pytest.raises(UserError, match="fits no layer"),
        stage(f"{TINY} {PLAIN} model.freeze=*.norm"),
    ):
        pass  # as its batch norm has another name


@pytest.mark.slow
def test_a_model_without_a_body_is_finetuned(mlflow):
    common = f"{TINY} pipeline=finetune train.epochs=1 pipeline.head_epochs=1"
    assert "pipeline.head_freeze sets model.freeze" in ropeway(common, code=2).stderr
    ropeway(f"{common} pipeline.head_freeze=[conv1,conv2]")
    assert [run.info.status for run in runs(mlflow)] == ["FINISHED"] * 3
