import numpy as np
import pytest
from PIL import Image

from ropeway.pipelines.data.loading import load_dataset
from ropeway.pipelines.data.order import batch_positions
from ropeway.pipelines.data.source import Examples, Source
from tests.support.driving import job


def load(overrides=""):
    return load_dataset(job(overrides).config.dataset)


def test_splits_are_disjoint_complete_and_stratified():
    data = load()
    rows = np.concatenate([split.rows for split in data.splits.values()])
    assert sorted(rows) == list(range(1797))
    shares = np.bincount(data.source.train.labels) / 1797
    for split in *data.splits.values(), load("dataset.limit=50").train:
        assert np.abs(np.bincount(split.classes) - shares * len(split)).max() < 1.5


def test_splits_follow_their_own_seed_only():
    rows = load().test.rows.tolist()
    assert load("seed=5 dataset.val_fraction=0 dataset.limit=99").test.rows.tolist() == rows
    assert load("dataset.split_seed=5").test.rows.tolist() != rows


def test_each_epoch_is_a_new_order_without_repeats():
    epochs = batch_positions(23, 5, 0, range(8)).reshape(2, 20)
    assert len(set(epochs[0])) == len(set(epochs[1])) == 20
    assert epochs[0].tolist() != epochs[1].tolist()
    assert batch_positions(23, 5, 0, range(5, 6)).ravel().tolist() == epochs[1, 5:10].tolist()


def test_the_hash_sees_the_last_pixel_the_labels_and_the_names(tmp_path):
    inputs, labels = np.zeros((30_000, 28, 28), np.uint8), np.zeros(30_000, int)

    def sha(inputs=inputs, labels=labels, names=("a", "b")):
        return Source(Examples(inputs, labels), names).sha256

    changed = inputs.copy()
    changed[-1, -1, -1] = 1
    np.save(tmp_path / "x.npy", inputs)
    assert sha(np.load(tmp_path / "x.npy", mmap_mode="r"), labels.astype(np.uint8)) == sha()
    assert len({sha(), sha(changed), sha(labels=labels + 1), sha(names=("a", "c"))}) == 4


def test_normalisation_is_measured_on_the_training_split_by_channel():
    config = job("dataset=synthetic dataset.shape=[4,4,3]").config.dataset
    data = load_dataset(config)
    inputs = data.source.schema.preprocessing(data.train.take(np.arange(len(data.train)))["inputs"])
    assert np.float64(inputs).mean((0, 1, 2)) == pytest.approx([0] * 3, abs=1e-5)
    assert np.float64(inputs).std((0, 1, 2)) == pytest.approx([1] * 3, abs=1e-5)


def test_resizing_is_pillows_bilinear():
    config = job("dataset.image_size=[11,13] dataset.mean=0.5 dataset.std=2").config.dataset
    data = load_dataset(config)
    stored = data.train.take(np.arange(1))["inputs"]
    expected = Image.fromarray(np.float32(stored[0, ..., 0])).resize((13, 11), Image.BILINEAR)
    ours = data.source.schema.preprocessing(stored)[0, ..., 0]
    np.testing.assert_allclose(ours, (np.asarray(expected) / 16 - 0.5) / 2, atol=1e-6)
