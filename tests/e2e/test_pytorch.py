"""PyTorch modules on the other back ends, and without PyTorch once they are trained."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from sklearn.datasets import load_digits

from tests.support.driving import ROOT, TINY, model_server, ropeway, runs, train

pytestmark = pytest.mark.slow

IMAGES = f"{TINY} dataset.shape=[32,32,3] train.batch_size=8"
SMALL = {
    "convnext": "convnext_atto +model.depths=[1,1,1,1] +model.dims=[8,8,16,16]",
    "efficientnet": "test_efficientnet +model.drop_rate=0.1",
    "deit": "deit_tiny_patch16_224 +model.depth=2 +model.embed_dim=24 +model.img_size=32",
}


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize(
    "device",
    ["device=mindspore_cpu device.threads=1 parallel=data parallel.devices=2", "device=openvino"],
)
def test_an_imported_model_passes_parity(name, device):
    model = f"model=timm model.model_name={SMALL[name]} +model.drop_path_rate=0.1"
    assert train(f"pipeline=parity {IMAGES} {model} {device}").tags["parity.verdict"] == "ok"


def test_a_run_resumes_evaluates_and_is_served_without_pytorch_and_the_models_file(mlflow):
    shutil.copy(ROOT / "tests/support/torch_modules.py", "mine.py")
    Path("conf/model").mkdir(parents=True)
    Path("conf/model/mine.yaml").write_text("_target_: mine.Net\nrate: 0.2")
    experiment = "model=mine train.keep=last"
    ropeway(f"{experiment} train.epochs=2 tracking.run_name=whole")
    ropeway(f"{experiment} train.epochs=1 tracking.run_name=half")
    Path("mine.py").unlink()
    Path("absent").mkdir()
    Path("absent/sitecustomize.py").write_text(
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'timm', 'transformers']))"
    )
    bare = {"env": {"PYTHONPATH": f"{Path('absent').resolve()}:{ROOT}"}, "fresh": True}
    ropeway("resume half train.epochs=2", **bare)
    whole, half = (
        load_file(mlflow.download_artifacts(x.info.run_id, "weights.safetensors"))
        for x in runs(mlflow)
    )
    for name, x in whole.items():
        np.testing.assert_array_equal(half[name], x, name)
    ropeway("pipeline=evaluate from_run=half", **bare)
    first, _, evaluated = runs(mlflow)
    assert evaluated.data.metrics["test/loss"] == pytest.approx(first.data.metrics["test/loss"])
    message = ropeway("model=timm model.model_name=test_vit", code=2, **bare).stderr
    assert "pip install 'ropeway[torch]'" in message

    digits = load_digits()
    with model_server(f"runs:/{first.info.run_id}/model", mlflow.tracking_uri) as ask:
        answers = ask(inputs=digits.images[:50, ..., None].tolist())["predictions"]
    found = [[*x.values()] if isinstance(x, dict) else x for x in answers]
    assert np.mean(np.argmax(found, axis=1) == digits.target[:50]) > 0.8
