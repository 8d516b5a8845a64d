"""`model=torch` on folders that timm and transformers write, and publishers' preprocessing."""

import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.numpy import load_file as load_arrays
from safetensors.numpy import save_file as save_arrays
from safetensors.torch import load_file
from sklearn.datasets import load_sample_image
from timm.models._hub import save_for_hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import ropeway
from ropeway.errors import UserError
from ropeway.pipelines.assembly.torch_builder import Builder
from ropeway.pipelines.data.fields import pictures
from ropeway.pipelines.trained import publishers
from tests.support.driving import assembly_of

PHOTO = load_sample_image("china.jpg")
SIZES = (301, 230), (226, 333), (224, 224), (90, 61)
FOLDER = "dataset=image_folder dataset.path=photos"
BRIEF = "train.steps=3 train.batch_size=8"
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *"abcdefgh"]


def assert_same_pixels(field, reference, flips=False):
    for size in SIZES:
        (picture := Image.fromarray(PHOTO).resize(size)).save("photo.png")
        like = field.preprocessing
        found = (pictures.decode("photo.png", field.format) / 255 - like.mean) / like.std
        expected = np.asarray(reference(picture)).transpose(1, 2, 0)
        np.testing.assert_allclose(found[..., ::-1] if flips else found, expected, atol=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "resnet18.a1_in1k",
        "resnet50.tv_in1k",
        "vit_small_patch16_224.augreg_in21k_ft_in1k",
        "convnext_small.fb_in22k_ft_in1k_384",
    ],
)
def test_images_are_resized_and_cropped_as_timm_does(name):
    stated = timm.models.get_pretrained_cfg(name).to_dict()
    field = publishers.images_for(Path(), {"pretrained_cfg": stated})
    assert_same_pixels(field, timm.data.create_transform(**timm.data.resolve_data_config(stated)))


@pytest.mark.parametrize(
    ("kind", "stated"),
    [
        *((x, None) for x in ("Bit", "ConvNext", "DeiT", "ViT", "CLIP", "MobileViT", "PoolFormer")),
        ("ConvNext", {"size": 224, "crop_pct": 0.875, "resample": 3}),
        ("ViT", {"size": 224, "do_normalize": True}),
        ("MobileViT", {"size": 288, "crop_size": 256, "resample": 2, "do_flip_channels": True}),
    ],
)
def test_images_are_resized_and_cropped_as_transformers_does(kind, stated):
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**stated or {})
    processor.save_pretrained(".")
    if stated:  # as the older repositories have it
        older = stated | {"feature_extractor_type": f"{kind}FeatureExtractor"}
        Path(publishers.PROCESSOR_FILE).write_text(json.dumps(older))
    field, flips = publishers.images_for(Path(), {}), publishers.flips_channels(Path())
    assert_same_pixels(field, lambda x: processor(x)["pixel_values"][0], flips)


@pytest.fixture
def photos():
    for number in range(36):
        (folder := Path("photos", "abc"[number % 3])).mkdir(parents=True, exist_ok=True)
        crop = PHOTO[number % 3 * 130 :, number * 9 :][: 40 + number, :61]
        Image.fromarray(crop).save(folder / f"{number}.png")
    return sorted(Path("photos").rglob("*.png"))[::7]


def write_timm(name="test_resnet"):
    module = timm.create_model(name, pretrained_cfg_overlay={"input_size": (3, 32, 32)})
    save_for_hf(module, "published", safe_serialization=True)
    return module


def write_transformers(kind="dinov2", builder=transformers.AutoModel):
    config = transformers.AutoConfig.for_model(kind, **SMALL, image_size=48, patch_size=8)
    (module := builder.from_config(config)).save_pretrained("published")
    processor = transformers.BitImageProcessorPil(size={"shortest_edge": 36}, crop_size=32)
    processor.save_pretrained("published")
    return module, processor


def tuned(overrides):
    """The trained model, and its exported state dict."""
    result = ropeway.run(*f"model=torch model.pretrained=published {overrides} {BRIEF}".split())
    ropeway.run("pipeline=export", "from_run=latest")
    return ropeway.load(result), load_file(next(Path("outputs").rglob("state_dict.safetensors")))


def assert_same_predictions(model, inputs, logits):
    expected = logits.softmax(1).detach()
    np.testing.assert_allclose(
        model.predict(inputs).iloc[:, -expected.shape[1] :], expected, atol=2e-6
    )
    assert expected.std(0).max() > 1e-4


@pytest.mark.slow
def test_a_tuned_model_of_timm_predicts_the_same_in_pytorch(photos, mlflow):
    published = write_timm()
    start = assembly_of(f"model=torch model.pretrained=published {FOLDER}").weights().params
    np.testing.assert_array_equal(
        start["conv1.0.kernel"].T.swapaxes(2, 3), published.conv1[0].weight.detach()
    )
    model, state = tuned(FOLDER)
    (module := timm.create_model("test_resnet", num_classes=3).eval()).load_state_dict(state)
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(published))
    assert_same_predictions(
        model, photos, module(torch.stack([prepare(Image.open(x)) for x in photos]))
    )


@pytest.mark.slow
def test_a_tuned_backbone_of_transformers_predicts_the_same_in_pytorch(photos, mlflow):
    published, processor = write_transformers()
    model, state = tuned(f"{FOLDER} model.lora.rank=2")
    assert (state["dinov2.embeddings.cls_token"] == published.embeddings.cls_token).all()
    module = transformers.AutoModelForImageClassification.from_pretrained("published", num_labels=3)
    module.load_state_dict(state)
    given = processor([*map(Image.open, photos)], return_tensors="pt")
    assert_same_predictions(model, photos, module(**given).logits)
    vectors = module.dinov2(**given).last_hidden_state.detach()
    expected = torch.cat([vectors[:, 0], vectors[:, 1:].mean(1)], 1)
    np.testing.assert_allclose(model.embed(photos).iloc[:, -32:], expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["electra", "gpt2"])
def test_a_tuned_model_for_text_predicts_the_same_in_pytorch(kind, mlflow):
    library = Tokenizer(models.WordLevel({x: n for n, x in enumerate(WORDS)}, "[UNK]"))
    library.pre_tokenizer = pre_tokenizers.Whitespace()
    templates = "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 2), ("[SEP]", 3)]
    library.post_processor = processors.TemplateProcessing(*templates)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=library, pad_token="[PAD]")
    tokenizer.save_pretrained("published")
    config = transformers.AutoConfig.for_model(kind, **SMALL, vocab_size=len(WORDS), pad_token_id=0)
    config.initializer_range = 0.3
    transformers.AutoModel.from_config(config).save_pretrained("published")
    draw = np.random.RandomState(0)
    texts = [
        [" ".join(draw.choice(WORDS[4:], draw.randint(2, 20))) for _ in "xy"] for _ in range(90)
    ]
    rows = [f"{x},{y},{x[0] < 'e'}" for x, y in texts]
    Path("pairs.csv").write_text("\n".join(["x,y,label", *rows]))
    model, state = tuned("dataset=table dataset.path=pairs.csv dataset.text_columns=[x,y]")
    module = transformers.AutoModelForSequenceClassification.from_pretrained("published")
    module.load_state_dict(state)
    options = {"padding": True, "return_token_type_ids": kind == "electra", "return_tensors": "pt"}
    given = tokenizer(*map(list, zip(*texts[:5], strict=True)), **options)
    assert_same_predictions(model, [{"x": x, "y": y} for x, y in texts[:5]], module(**given).logits)


@pytest.mark.slow
def test_the_transfer_recipe_finds_the_body_and_the_norms_of_an_imported_model(photos, mlflow):
    published = write_timm().state_dict()
    ropeway.run(
        *f"experiment=transfer model=torch model.pretrained=published {FOLDER} {BRIEF}".split()
    )
    first, second = (
        load_arrays(x)
        for x in sorted(
            Path("outputs").rglob("artifacts/weights.safetensors"), key=lambda x: x.stat().st_mtime
        )
    )
    np.testing.assert_array_equal(
        first["conv1.0.kernel"].T.swapaxes(2, 3), published["conv1.0.weight"]
    )
    np.testing.assert_array_equal(second["bn1.mean"], published["bn1.running_mean"])


@pytest.mark.slow
def test_a_backbone_without_a_classifier_gets_a_linear_head(photos):
    write_transformers("dinov3_vit")
    assembly = assembly_of(f"model=torch model.pretrained=published {FOLDER}")
    assert assembly.network.shapes.arrays.keys() - assembly.start.given_names == {
        "head.kernel",
        "head.bias",
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write", "head"), [(write_timm, "fc"), (write_transformers, "classifier")]
)
def test_the_head_is_what_changes_with_the_number_of_outputs(write, head, photos):
    write()
    assembly = assembly_of(f"model=torch model.pretrained=published {FOLDER}")
    given = assembly.blueprint, assembly.experiment.model, assembly.pretrained, assembly.data.train
    assert Builder(*given).shapes_with_another_output()[f"{head}.bias"] == (4,)
    assert assembly.blueprint.graph.head == (f"{head}.weight", f"{head}.bias")


def edit_config(**changes):
    file = Path("published/config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("architecture", ["resnetaa50", "resnetblur50"])
def test_a_resnet_that_computes_something_else_is_sent_to_model_torch(architecture, photos):
    write_timm()
    edit_config(architecture=architecture)
    with pytest.raises(UserError, match=f"is timm's {architecture}, which ResNet .* model=torch"):
        assembly_of(f"model=resnet50 model.pretrained=published {FOLDER}")


@pytest.mark.parametrize("write", [write_timm, write_transformers])
def test_weights_that_lack_a_layer_are_refused(write, photos):
    write()
    arrays = load_arrays(file := "published/model.safetensors")
    absent = next(name for name in sorted(arrays) if "layer" in name and name.endswith("weight"))
    save_arrays({k: x for k, x in arrays.items() if k != absent}, file, {"format": "pt"})
    with pytest.raises(UserError, match=r"do not fit .*layer.*weight is absent"):
        assembly_of(f"model=torch model.pretrained=published {FOLDER}").weights()


def test_a_repositorys_code_is_not_run(photos):
    write_transformers()
    Path("published/theirs.py").write_text("open('ran', 'w')")
    edit_config(model_type="theirs", auto_map={"AutoConfig": "theirs.Config"})
    with pytest.raises(UserError, match="has no model_type theirs, and Ropeway runs no code"):
        assembly_of(f"model=torch model.pretrained=published {FOLDER}").weights()
    assert not Path("ran").exists()
