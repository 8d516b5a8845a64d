"""The shipped experiments, shrunken where they are long."""

import math

import pytest

from ropeway.pipelines.data.readers.mnist import DEBIAN_FASHION_MNIST
from tests.support.driving import needs, train

pytestmark = pytest.mark.slow


@pytest.fixture
def fashion():
    needs(DEBIAN_FASHION_MNIST.is_dir(), "Debian's dataset-fashion-mnist")
    return "dataset=fashion_mnist"


def test_one_epoch_of_fashion_mnist(fashion):
    metrics = train(f"{fashion} train.epochs=1 train.batch_size=32").metrics
    assert metrics["test/accuracy"] >= 0.82
    assert metrics["test/examples"] == 10_000


def test_quickstart_mlp(fashion):
    assert train(f"experiment=quickstart_mlp {fashion}").metrics["test/accuracy"] >= 0.84


def test_lenet_mnist(fashion):
    run = train(f"experiment=lenet_mnist {fashion} train.steps=300")
    assert run.metrics["test/accuracy"] > 0.65
    assert run.weights["dense1.kernel"].shape == (16 * 5 * 5, 120)


def test_lenet_broadcast(fashion, capsys):
    run = train(f"experiment=lenet_broadcast {fashion} dataset.limit=6400")
    assert (run.tags["parallel.replicas"], run.tags["parallel.replicas_identical"]) == ("2", "true")
    assert max(run.history["train/loss"]) == 100
    assert "ms/step" in capsys.readouterr().out


@pytest.mark.thorough
def test_lenet_data_parallel():
    def losses(overrides):
        shrunken = "train.steps=2 dataset.test_size=0"
        return train(f"experiment=lenet_data_parallel {shrunken} {overrides}").history["train/loss"]

    single = losses("parallel.devices=1")
    assert losses("") == pytest.approx(single, abs=1e-5)
    assert losses("device=interpreter") == pytest.approx(single, abs=1e-5)


def test_resnet_block():
    run = train("experiment=resnet_block dataset.shape=[6,6,256] model.channels=256")
    first, second = run.history["train/loss"].values()
    assert first == pytest.approx(math.log(1001), abs=0.05)
    assert second < first
    pooling = "reduce_window" if run.tags["device.kernels"] == "default" else "ropeway_pooling"
    assert pooling in (run.journal.artifacts / "graph/stablehlo.txt").read_text()
