import re

import numpy as np
import pytest

from ropeway.devices.replicas import Replicas
from ropeway.errors import RunFailed, UserError
from ropeway.pipelines.stages.parity.probe import thinned
from ropeway.pipelines.tasks.metrics import differing_choices
from tests.support import own_tasks as own
from tests.support.driving import TINY, composer, needs_mindspore, train
from tests.support.own import PLAIN

PARITY = "pipeline=parity pipeline.operators=none pipeline.steps=2"
SLOW = pytest.mark.slow


@SLOW
@pytest.mark.parametrize(
    ("device", "model"),
    [
        ("cpu parallel=data", "resnet_block"),
        ("interpreter", "mlp"),
        ("openvino", "lenet5"),
        ("openvino", "resnet_block"),
        ("mindspore_cpu device.threads=1 parallel=data", "mlp"),
    ],
)
def test_every_device_agrees_with_the_reference(device, model, capsys):
    run = train(f"{PARITY} model={model} device={device}")
    assert run.tags["parity.verdict"] == "ok"
    assert run.metrics["parity/output"] < 1e-5
    assert list(run.history["parity/drift"]) == [1, 2]
    assert "Both sides ran on" not in capsys.readouterr().out


@SLOW
def test_a_check_of_the_cpu_against_itself_says_how_little_it_shows(capsys):
    train(f"{PARITY} model=mlp device=cpu")
    assert "Both sides ran on cpu, so this says nothing about another" in capsys.readouterr().out


@SLOW
@pytest.mark.parametrize(
    ("device", "cases"),
    [("openvino", 67), pytest.param("mindspore_cpu parallel=data", 68, marks=pytest.mark.thorough)],
)
def test_the_operator_suite_passes(device, cases):
    run = train(f"pipeline=parity pipeline.steps=0 device={device}")
    assert (run.metrics["operators/cases"], run.metrics["operators/failed"]) == (cases, 0)
    report = (run.journal.artifacts / "reports/operators.md").read_text()
    assert report.count("| ok |") == cases
    assert "| max pool: input gradient | NCHW VALID stride 2 |" in report


def test_a_large_output_is_thinned_evenly_over_rows_columns_and_channels():
    shape = 56, 56, 64
    kept = np.asarray(thinned(np.arange(2 * np.prod(shape)).reshape(2, *shape)))
    assert 10_000 < kept.shape[1] <= 16_384
    for places, size in zip(np.unravel_index(kept[0], shape), shape, strict=True):
        np.testing.assert_allclose(np.bincount(places, minlength=size), kept[0].size / size, 0.05)


@pytest.fixture
def spoil(monkeypatch):
    """Makes an OpenVINO lowering 10% too large, for the nodes that a condition picks."""
    from ropeway.devices.openvino.lowerings import LOWERINGS, ops

    def one(op, condition):
        sound = LOWERINGS[op]

        def lowering(node, *operands):
            return ops.multiply(sound(node, *operands), np.float32(1.1 if condition(node) else 1))

        monkeypatch.setitem(LOWERINGS, op, lowering)

    return one


@SLOW
@pytest.mark.parametrize(
    ("op", "condition", "culprit"),
    [
        ("conv", lambda node: node.attrs["groups"] > 1, "the output of depthwise"),
        pytest.param("mul", lambda node: node.layer == "optimizer", "the update", marks=SLOW),
        pytest.param("batch_norm_apply", lambda node: True, "the output of batch_norm", marks=SLOW),
        pytest.param("conv_input_grad", lambda node: True, "the gradient of depthwise", marks=SLOW),
    ],
)
def test_a_broken_lowering_is_traced_to_its_layer(spoil, op, condition, culprit):
    spoil(op, condition)
    with pytest.raises(RunFailed, match=f"The first to diverge is {culprit}.*, by .* at step"):
        train(f"{TINY} {PARITY} {PLAIN} device=openvino")


DEPTHS = [
    pytest.param("model=mlp", "dense.0.kernel", id="shallow"),
    pytest.param("model=resnet20", "body.stages.1.1.units.0.conv.kernel", id="deep", marks=SLOW),
]
ON_TWO = f"{TINY} {PARITY} pipeline.steps=1 parallel=data parallel.devices=2"


def scale_gradients(monkeypatch, factor, layer=None):
    """Plants a fault on several replicas, in one layer's gradient or else in all."""
    sound = Replicas.mean

    def scaled(total):
        return {name: x * (factor if layer in (name, None) else 1) for name, x in total.items()}

    def spoiled(replicas, terms):
        if replicas.count > 1:
            terms = [x._replace(total=scaled(x.total)) for x in terms]
        return sound(replicas, terms)

    monkeypatch.setattr(Replicas, "mean", spoiled)


@SLOW
@pytest.mark.parametrize(("model", "layer"), DEPTHS)
def test_one_layers_gradient_that_is_5_percent_off_fails(model, layer, monkeypatch):
    assert train(f"{ON_TWO} {model}").tags["parity.verdict"] == "ok"
    scale_gradients(monkeypatch, 1.05, layer)
    with pytest.raises(RunFailed, match=f"first to diverge is the gradient of {layer}, by 5..e-02"):
        train(f"{ON_TWO} {model}")


@pytest.mark.parametrize(("model", "layer"), DEPTHS)
@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=SLOW)])
def test_a_missing_mean_over_the_replicas_fails(model, layer, precision, monkeypatch):
    monkeypatch.setattr(Replicas, "mean", lambda _, terms: terms)
    with pytest.raises(RunFailed, match="first to diverge is the gradient"):
        train(f"{ON_TWO} {model} train.precision={precision}")


def test_a_large_model_shows_its_first_mismatch_and_stores_every_row(monkeypatch, capsys):
    deep = f"{ON_TWO} model=mlp model.hidden=[{','.join(['8'] * 14)}]"
    stored = (train(deep).journal.artifacts / "reports/parity.md").read_text().count("| ok |")
    shown = capsys.readouterr().out
    assert f"has all {stored} rows" in shown
    assert shown.count(" ok") < 8 < 40 < stored
    scale_gradients(monkeypatch, 1.5)
    with pytest.raises(RunFailed, match="first to diverge is the gradient") as failure:
        train(deep)
    first = re.search(r"gradient of (\S+),", str(failure.value))[1]
    assert re.search(rf"gradient +{first} .*MISMATCH", capsys.readouterr().out)


def fitted(margin):
    """The overrides of a model whose loss on its data is about exp(-margin)."""
    labels = np.arange(200) % 2
    signs = (2 * labels - 1) * np.random.default_rng(0).uniform(0.99, 1.01, 200)
    np.savez("signs.npz", x=signs[:, None], y=labels)
    model = "model=mlp model._target_=tests.support.own_tasks.Sure ~model.hidden ~model.dropout"
    data = "dataset=npz dataset.path=signs.npz"
    return f"{PARITY} pipeline.steps=1 {data} {model} +model.margin={margin}"


@pytest.mark.parametrize(
    ("device", "margin"),
    [("train.precision=fp16", 40), pytest.param("device=mindspore_cpu", 12, marks=SLOW)],
)
def test_the_rounding_of_a_fitted_models_gradients_is_no_mismatch(device, margin):
    if "mindspore" in device:
        needs_mindspore()
    assert train(f"{fitted(margin)} {device}").tags["parity.verdict"] == "ok"


@pytest.mark.parametrize(("margin", "factor"), [(4, 1.05), (8, 2)])
def test_a_fitted_models_wrong_gradient_still_fails(margin, factor, monkeypatch):
    scale_gradients(monkeypatch, factor)
    with pytest.raises(RunFailed, match="first to diverge is the gradient"):
        train(f"{fitted(margin)} parallel=data parallel.devices=2")


def test_the_suite_names_a_broken_and_a_missing_operator(spoil, capsys):
    spoil("matmul", lambda node: True)
    spoil("exp", lambda node: 1 / 0)
    with pytest.raises(RunFailed, match="5 of 15 operator cases fail, first matmul"):
        train("pipeline=parity pipeline.steps=0 pipeline.operators=short device=openvino")
    shown = capsys.readouterr().out
    assert (shown.count("FAILED: division by zero"), shown.count("MISMATCH")) == (2, 3)


@SLOW
@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=SLOW)])
def test_half_precision_passes_at_its_own_tolerance_and_fails_at_fp32s(precision):
    overrides = f"{PARITY} model=mlp train.precision={precision}"
    assert train(overrides).tags["parity.verdict"] == "ok"
    with pytest.raises(RunFailed, match=r"tolerance 1\.0e-04"):
        train(f"{overrides} pipeline.tolerance=1e-4")


def test_only_a_near_tie_may_change_a_label():
    theirs = np.array([[1.0, 0.99999], [1.0, 0.5]])
    assert differing_choices(theirs[:, ::-1], theirs, 1e-4) == 0.5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("device=openvino parallel=data", "device=openvino has one replica"),
        ("device=openvino train.precision=bf16", "cannot do train.precision=bf16"),
        ("device=openvino device.plugin=FPGA", "OpenVINO finds no device.plugin=FPGA"),
        ("device=tensorrt", "Choose from: ascend, auto, cpu"),
        ("pipeline=parity pipeline.reference.device=gpu", "pipeline.reference is not usable"),
        ("pipeline=parity pipeline.reference.device=cpuu", "Did you mean cpu"),
        ("pipeline=benchmark device=openvino pipeline.trace=true", "cannot do pipeline.trace=true"),
        ("pipeline=benchmark pipeline.batch_sizes=[8,999]", "pipeline.batch_sizes=999 exceeds"),
    ],
)
def test_what_a_target_cannot_do_is_refused_before_a_run_is_made(overrides, message, tmp_path):
    with pytest.raises(UserError, match=message):
        train(f"{TINY} model=mlp {overrides}")
    assert not list(tmp_path.iterdir())


ELSEWHERE = "unet", "gpt", "bert", "timm", "torch"  # each passes parity in a test of its own
IMAGE_MODELS = [x for x in composer().groups["model"] if x not in ELSEWHERE]
EVERY_MODEL_AND_TASK = [
    *(f"{TINY} dataset.shape=[64,64,3] train.batch_size=8 model={x}" for x in IMAGE_MODELS),
    f"{own.using(own.masks)} model=unet",
    *(f"{own.using(x)} model=mlp" for x in (own.two_classes, own.two_amounts, own.three_labels)),
    own.using(own.unlabelled, own.Linear, own.Denoising),
    own.using(own.sentences, own.Tagger, own.Tagging),
]


@pytest.mark.thorough
@pytest.mark.parametrize("experiment", EVERY_MODEL_AND_TASK)
@pytest.mark.parametrize("device", ["openvino", "mindspore_cpu device.threads=1 parallel=data"])
def test_every_shipped_model_and_task_passes_on_both_bridges(device, experiment):
    assert train(f"{experiment} {PARITY} device={device}").tags["parity.verdict"] == "ok"
