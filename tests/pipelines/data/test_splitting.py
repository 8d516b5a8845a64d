"""Splits that are cut at random."""

import numpy as np
from sklearn.datasets import load_digits

from ropeway.pipelines.data.loading import load_dataset
from ropeway.pipelines.data.source import Examples, Source
from tests.support.driving import job
from tests.support.sources import split_source


def load(overrides=""):
    return load_dataset(job(overrides).config.dataset)


def test_splits_are_disjoint_complete_and_stratified():
    source = Source(Examples(*load_digits(return_X_y=True)), tuple("0123456789"))
    data = split_source(source)
    rows = np.concatenate([split.rows for split in data.splits.values()])
    assert sorted(rows) == list(range(1797))
    shares = np.bincount(data.source.train.labels) / 1797
    for split in *data.splits.values(), split_source(source, limit=50).train:
        assert np.abs(np.bincount(split.classes) - shares * len(split)).max() < 1.5


def test_splits_follow_their_own_seed_only():
    rows = load().test.rows.tolist()
    assert load("seed=5 dataset.val_fraction=0 dataset.limit=99").test.rows.tolist() == rows
    assert load("dataset.split_seed=5").test.rows.tolist() != rows
