"""A PyTorch module as an experiment's model keeps Ropeway's rules, and PyTorch's results."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

import ropeway
from ropeway.errors import UserError
from ropeway.models.pytorch import operators
from ropeway.pipelines.assembly.batching import make_batches
from ropeway.pipelines.data.fields.values import Misfit
from ropeway.pipelines.data.seeding import seeded
from ropeway.pipelines.trained.torch_layout import to_torch
from ropeway.pipelines.training.trainable import decayed_names
from tests.support import torch_modules
from tests.support.driving import TINY, assembly_of, job, train

STEPS = f"{TINY} train.batch_size=16 train.steps=4"


def own(name, group="model", **settings):
    """Writes the option of a module or a dataset, and returns the override that chooses it."""
    return f"{group}._target_=tests.support.torch_modules.{name} " + " ".join(
        f"+{group}.{key}={x}" for key, x in settings.items()
    )


def model(name, **settings):
    return f"model=lenet5 ~model.hidden ~model.channels {own(name, **settings)}"


def state_dict(assembly, arrays):
    return {k: torch.tensor(x) for k, x in to_torch(arrays, assembly.network).items()}


def test_training_gives_the_weights_and_statistics_that_pytorch_trains():
    overrides = f"{STEPS} {model('Net')} seed=3 optimizer=sgd optimizer.lr=0.1"
    assembly = assembly_of(overrides)
    torch.manual_seed(3)
    module = torch_modules.Net(10)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for step in range(4):
        batch = make_batches(assembly).first(step)[1]
        images = torch.tensor(np.array(assembly.network.preprocessed(batch["inputs"])))
        logits = module(images.reshape(-1, 1, 8, 8))
        optimizer.zero_grad()
        F.cross_entropy(logits, torch.tensor(batch["labels"]).long()).backward()
        optimizer.step()
    found, expected = state_dict(assembly, train(overrides).weights), module.state_dict()
    assert found.keys() == expected.keys()
    for name in expected.keys() - {"features.1.num_batches_tracked"}:
        np.testing.assert_allclose(found[name], expected[name], atol=2e-6, err_msg=name)


@pytest.mark.parametrize(
    ("net", "division"),
    [
        (model("Net", rate=0.3), "parallel=data parallel.devices=2"),
        (model("Net", rate=0.3), "parallel=fsdp parallel.devices=2"),
        (model("Tied"), "parallel=data parallel.devices=2"),
        (model("Tied"), "train.accumulate=2"),
    ],
)
def test_dropout_and_batch_norm_do_not_depend_on_how_the_batch_is_divided(net, division):
    whole, divided = (train(f"{STEPS} {net} {x}").weights for x in ("", division))
    for name, x in whole.items():
        np.testing.assert_allclose(divided[name], x, atol=2e-6, err_msg=name)


def test_dropout_and_drop_path_drop_their_share_and_only_in_training():
    assembly = assembly_of(f"{STEPS} {model('Net', rate=0.25)}")
    images = assembly.data.train.take(np.arange(128))["inputs"]

    def call(training):
        given = assembly.weights(), images
        return assembly.network.call(lambda net, x: net(x), *given, training=training).activations

    skipped = (call(True)["skip"] == 0).mean(axis=1)
    assert {*skipped.tolist()} == {0, 1} and skipped.mean() == pytest.approx(0.25, abs=0.1)
    dropped = (call(True)["dropout"] == 0)[skipped == 0]
    assert dropped.mean() == pytest.approx(0.25, abs=0.02)
    assert "skip" not in call(False)


def test_layers_keep_their_names_for_freezing_rates_and_decay():
    start = (assembly := assembly_of(f"{STEPS} {model('Net')}")).weights().arrays
    assert decayed_names(assembly.network) == {
        "features.0.kernel",
        "hidden.kernel",
        "classifier.kernel",
    }
    shapes = {x.path: (x.kind, x.output_shape) for x in assembly.summary.layers}
    assert shapes["features.1"] == ("BatchNorm", (8, 8, 4))
    assert shapes["features"] == ("Sequential", (4, 4, 4))

    def changed(settings):
        end = train(f"{STEPS} {model('Net')} {settings}").weights
        return {name.rpartition(".")[0] for name, x in end.items() if (x != start[name]).any()}

    assert changed("model.freeze=[features] model.lr_scale={hidden:0}") == {"classifier"}
    assert changed("model.freeze=[head,*.norm]") == {"features.0", "hidden"}


def test_lora_adapts_linear_layers_on_weights_that_pytorch_saved():
    save_file((saved := torch_modules.Net(3).state_dict()), "net.safetensors")
    overrides = f"{STEPS} {model('Net')} model.pretrained=net.safetensors model.lora.rank=2"
    overrides += " model.lora.layers=[hidden]"
    assembly = assembly_of(overrides)
    np.testing.assert_array_equal(
        assembly.weights().params["hidden.kernel"].T, saved["hidden.weight"]
    )
    assert train(overrides).weights.keys() == {
        *("hidden.adapter_down", "hidden.adapter_up", "classifier.kernel", "classifier.bias")
    }


def test_tied_arrays_are_one_and_the_state_dict_has_every_name():
    assembly = assembly_of(overrides := f"{STEPS} {model('Tied')} seed=1")
    weights = train(overrides).weights
    assert weights.keys() == {
        "first.weight",
        "first.bias",
        "back.bias",
        "out.kernel",
        "out.bias",
        "order",
    }
    (module := torch_modules.Tied(10).eval()).load_state_dict(
        state_dict(assembly, weights), strict=True
    )
    images = assembly.data.train.take(np.arange(1))["inputs"]
    expected = module(
        torch.tensor(np.array(assembly.network.preprocessed(images)))[:, None, :, :, 0]
    )
    found = assembly.network.apply(assembly.network.shapes.with_values(weights), images)
    np.testing.assert_allclose(found, expected.detach(), atol=1e-6)


def test_a_constructor_gets_its_own_argument_pretrained():
    assert (
        assembly_of(f"{STEPS} {model('Net')} model.pretrained=true").weights().params["gain"][0]
        == 2
    )


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("operator", "uses the operator digamma in the layer 1.1, which"),
        ("branch", r"branches on a tensor's values, in the layer 1.1 \(torch_modules.py:\d+\)"),
        ("size", "takes a size or a number from a tensor's values in the layer 1.1"),
        ("loop", "computes differently for each batch size"),
        ("numpy", "cannot be exported, in the layer 1.1"),
        ("backward", "the gradient of 1.0.(weight|bias) differs from PyTorch's by 200.0%"),
        ("mixing", "mixes the examples of a batch"),
    ],
)
def test_what_cannot_be_imported_exactly_is_refused_before_the_run(fault, message, capfd):
    with pytest.raises(UserError, match=message) as caught:
        train(f"{STEPS} {model('faulty', fault=fault)} train.accumulate=2")
    assert "\n" not in str(caught.value)
    assert capfd.readouterr().err == ""
    assert not list(Path().glob("outputs/*/artifacts/*"))


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: x if random.random() < 0.01 else x.tanh(),
        lambda x: x if np.random.uniform() > 0.99 else x.tanh(),
        lambda x: x * (1 + 1e-5 * np.random.normal()),
        lambda x: x.roll(random.randrange(10) // 9, 1),
    ],
)
def test_a_choice_by_pythons_or_numpys_random_numbers_is_refused(forward, monkeypatch):
    monkeypatch.setitem(torch_modules.FAULTS, "new", forward)
    with seeded(0):
        outputs = {str(forward(torch.eye(2)).tolist()) for _ in range(1000)}
    assert len(outputs) > 1
    with pytest.raises(UserError, match="a random number of Python's or NumPy's"):
        assembly_of(f"{STEPS} {model('faulty', fault='new')}").blueprint  # noqa: B018


@pytest.mark.parametrize("has_own_generator", [False, True])
def test_layer_drop_is_imported_only_with_a_probability_of_0(has_own_generator):
    def graph(rate):
        net = model("LayerDrop", rate=rate, has_own_generator=has_own_generator)
        return assembly_of(f"{STEPS} {net}").blueprint.graph

    assert "hidden.weight" in graph(0).arrays
    with pytest.raises(UserError, match="a random number of Python's or NumPy's"):
        graph(0.1)


def test_a_module_that_cannot_read_the_data_is_told_in_which_layer():
    with pytest.raises(UserError, match=r"inputs of batch×1×12×12: .*, in Net \(torch_modules"):
        train(f"{STEPS} {model('Net')} dataset.image_size=12")


def test_the_proof_finds_a_planted_fault_in_an_operator(monkeypatch):
    monkeypatch.setenv("ROPEWAY_CACHE", "cache")
    tanh = operators.OPERATORS["tanh.default"]
    monkeypatch.setitem(operators.OPERATORS, "tanh.default", lambda x: tanh(x) * 1.02)
    with pytest.raises(UserError, match="is not exact: the"):
        train(f"{STEPS} {model('Net')}")


def test_the_graph_is_exported_again_only_if_the_module_does_something_else(monkeypatch, capsys):
    def is_exported(settings=""):
        assert assembly_of(f"{STEPS} {model('faulty', fault='new')} {settings}").blueprint.graph
        return "Importing" in capsys.readouterr().out

    monkeypatch.setenv("ROPEWAY_CACHE", "cache")
    monkeypatch.setitem(torch_modules.FAULTS, "new", lambda x: x.clamp(max=100))
    assert [is_exported(), is_exported("seed=1")] == [True, False]
    monkeypatch.setitem(torch_modules.FAULTS, "new", lambda x: x.clamp(max=99))
    assert is_exported()


def test_a_module_gets_a_datasets_tensors_as_they_are():
    dataset = f"dataset=digits {own('ids', 'dataset')}"
    assembly = assembly_of(f"{dataset} {model('Words')}")
    given = assembly.network.preprocessed(assembly.data.train.take(np.arange(5))["inputs"])
    np.testing.assert_array_equal(
        given, torch_modules.ids().tensors[0][assembly.data.train.rows[:5]]
    )
    assert given.dtype == np.int32
    assert train(f"{dataset} {model('Words')} train.epochs=1").metrics["test/loss"] > 0


JITTERED = f"dataset=digits {own('Jittered', 'dataset')} model=mlp train.batch_size=8"


def test_a_datasets_random_transforms_follow_the_seed_the_step_and_the_example():
    def draws(settings, steps):
        inputs = make_batches(assembly_of(f"{JITTERED} {settings}")).chunk(steps)[1]["inputs"]
        return inputs[:, :, 0, :4, 0]  # [steps, batch, the index and three draws]

    before = torch.get_rng_state(), random.getstate()
    first = draws("", range(12))
    assert (torch.get_rng_state() == before[0]).all() and random.getstate() == before[1]
    assert len(np.unique(first[..., 0])) < 64
    assert [len(np.unique(first[..., n])) for n in (1, 2, 3)] == [96] * 3
    np.testing.assert_array_equal(draws("dataset.reading_threads=4", range(7, 9)), first[7:9])
    assert not np.isin(draws("seed=1", range(12))[..., 1], first[..., 1]).any()


def test_a_transform_that_changes_kept_labels_is_refused_with_a_fix_that_works():
    overrides = f"{JITTERED} +dataset.moves_labels=true train.epochs=1"
    with pytest.raises(UserError, match=r"changes the labels.*dataset\.fingerprint"):
        train(overrides)
    assert train(f"{overrides} dataset.fingerprint=1").metrics["test/loss"] > 0


ROWS = f"dataset=digits {own('rows', 'dataset')} optimizer=adam optimizer.lr=0.3 train.steps=200"


def exported(overrides, module):
    """The trained model, after its exported state dict has been loaded into the module."""
    result = ropeway.run(*overrides.split(), quiet=True)
    ropeway.run("pipeline=export", "from_run=latest", quiet=True)
    module.eval().load_state_dict(load_file(next(Path("outputs").rglob("state_dict.safetensors"))))
    return ropeway.load(result)


@pytest.mark.slow
@pytest.mark.parametrize("is_positive", [False, True])
def test_a_regressions_state_dict_predicts_in_the_labels_units(is_positive, mlflow):
    module, x = torch_modules.Row(is_positive), torch.randn(9, 3).clamp(-2, 2)
    trained = exported(f"{ROWS} {model('Row', is_positive=is_positive)}", module)
    np.testing.assert_allclose(module(x).detach(), 20 + 3 * x[:, 0], atol=0.3)
    np.testing.assert_allclose(module(x).detach(), trained.predict(x.numpy())["prediction"], 1e-5)
    assert not module.fixed[0].running_mean.any()


@pytest.mark.slow
def test_one_logit_serves_for_two_classes_and_a_later_run_starts_from_it(mlflow):
    module, x = torch_modules.Row(), torch.randn(9, 3)
    trained = exported(overrides := f"{ROWS} +dataset.are_classes=true {model('Row')}", module)
    found = trained.predict(x.numpy()).iloc[:, -1]
    np.testing.assert_allclose(module(x).sigmoid().detach(), found, atol=1e-5)
    assert train(f"{overrides} model.pretrained={trained.run_id}").metrics["test/accuracy"] > 0.9


@pytest.mark.slow
def test_a_recurrent_module_that_samples_is_exported_to_onnx(mlflow):
    exported(f"{ROWS} +dataset.are_classes=true {model('Sampling')}", torch_modules.Sampling())
    assert next(Path("outputs").rglob("model.onnx"))


def test_random_split_cuts_the_same_splits_in_every_process():
    def splits(seed):
        torch.manual_seed(seed)
        return assembly_of(f"{ROWS} model=mlp").data.part_hashes

    assert splits(1) == splits(2)


def test_a_label_that_is_an_image_has_the_layout_of_the_input():
    dataset = f"dataset=digits {own('pictures', 'dataset')} {model('Net')}"
    data = assembly_of(dataset).data
    batch = data.train.take(np.arange(3))
    np.testing.assert_array_equal(batch["labels"], 2 * batch["inputs"])
    masks = assembly_of(f"{dataset} +dataset.are_masks=true").data.train.take(np.arange(3))
    np.testing.assert_array_equal(masks["labels"], masks["inputs"][..., 0] > 0)
    with pytest.raises(Misfit, match="reads numbers"):  # a file would lack the dataset's transforms
        data.source.schema.read({"inputs": [Path("photo.png")]})


def test_timms_usual_weights_are_opened_with_their_preprocessing():
    settings = job("model=timm model.model_name=resnet18 model.pretrained=true").config.model
    assert settings.source == "timm/resnet18.a1_in1k"
