"""The preprocessing that the settings and the training split give."""

import numpy as np
import pytest
from PIL import Image

from ropeway.pipelines.data.loading import load_dataset
from tests.support.driving import job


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
