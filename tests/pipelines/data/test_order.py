"""The order of the training examples."""

import numpy as np
import pytest

from ropeway.pipelines.data.order import balanced_positions, batch_positions


def test_each_epoch_is_a_new_order_without_repeats():
    epochs = batch_positions(23, 5, 0, range(8)).reshape(2, 20)
    assert len(set(epochs[0])) == len(set(epochs[1])) == 20
    assert epochs[0].tolist() != epochs[1].tolist()
    assert batch_positions(23, 5, 0, range(5, 6)).ravel().tolist() == epochs[1, 5:10].tolist()


def test_balanced_sampling_draws_rare_classes_as_often():
    classes = np.repeat([0, 2], [980, 20])
    drawn = balanced_positions(classes, 100, 0, range(30))
    assert (classes[drawn] == 2).mean() == pytest.approx(0.5, abs=0.03)
    assert set(drawn[drawn >= 980]) == set(range(980, 1000))
