import jax
import numpy as np
import pytest
from numpy.random import RandomState
from sklearn.datasets import load_digits

from ropeway.pipelines.data import augmentation
from tests.support.driving import TINY, stage, train

IMAGES = RandomState(0).randint(1, 200, (200, 6, 7, 3)).astype(np.uint8)
ALL = (
    "augment.crop=1 augment.flip=true augment.rotate=9 augment.jitter=0.2 augment.cutout=2 "
    "augment.mixup=0.4 "
)
ALL += "+augment.own.invert._target_=tests.support.own.invert"


def test_a_crop_is_a_window_of_the_padded_image():
    padded, found = np.pad(IMAGES, [(0, 0), (2, 2), (2, 2), (0, 0)]), set()
    for whole, window in zip(
        padded, augmentation.crop(IMAGES.copy(), RandomState(0), 2), strict=True
    ):
        (offset,) = [
            (y, x)
            for y in range(5)
            for x in range(5)
            if (whole[y : y + 6, x : x + 7] == window).all()
        ]
        found.add(offset)
    assert len(found) == 25


def test_about_half_are_mirrored():
    flipped = augmentation.flip(IMAGES.copy(), RandomState(0))
    mirrored, kept = ((flipped == x).all(axis=(1, 2, 3)) for x in (IMAGES[:, :, ::-1], IMAGES))
    assert ((mirrored ^ kept).all(), 80 < mirrored.sum() < 120) == (True, True)


@pytest.mark.parametrize(
    "shape", [(224, 224, 3), (75, 80, 3), (75, 77, 3), (130, 130, 1), (70, 70, 4)]
)
def test_large_images_are_mirrored_by_the_same_draws(shape):
    images = RandomState(0).randint(0, 256, (6, *shape)).astype(np.uint8)
    chosen = (RandomState(1).uniform(0, 1, 6) < 0.5)[:, None, None, None]
    expected = np.where(chosen, images[:, :, ::-1], images)
    np.testing.assert_array_equal(augmentation.flip(images, RandomState(1)), expected)


def test_rotation_stays_within_its_angle():
    dots = np.zeros((99, 41, 41, 1))
    dots[:, 20, 35] = 1
    turned = augmentation.rotate(dots, RandomState(0), 30)[..., 0]
    y, x = ((turned * axis).sum((1, 2)) for axis in np.mgrid[-20:21, -20:21])
    angles = np.degrees(np.arctan2(y, x))
    assert (-31 < angles.min() < -25, 25 < angles.max() < 31) == (True, True)


def test_cutout_and_jitter_stay_within_their_size():
    holes = (
        (augmentation.cutout(IMAGES.copy(), RandomState(0), 3) == 0).all(axis=3).sum(axis=(1, 2))
    )
    assert (holes.min(), holes.max()) == (4, 9)
    gains = augmentation.jitter(np.float32(IMAGES), RandomState(0), 0.2).mean(
        (1, 2, 3)
    ) / IMAGES.mean((1, 2, 3))
    assert (gains.min(), gains.max()) == pytest.approx((0.8, 1.2), abs=0.01)


def test_mixup_blends_labels_as_it_blends_inputs():
    with stage(f"{TINY} model=mlp augment.mixup=9") as built:
        labels = np.arange(10)
        mixed = built.batches.augment(
            {"inputs": np.eye(10)[labels], "labels": labels}, RandomState(0)
        )
    np.testing.assert_allclose(mixed["inputs"], mixed["labels"])
    assert mixed["labels"].max(axis=1).min() < 0.9


def test_a_steps_batch_depends_on_nothing_but_the_seed_and_the_step():
    with stage(f"{TINY} model=mlp train.sampling=balanced {ALL}") as built:
        together, alone = built.batches.chunk(range(5))[1], built.batches.chunk(range(3, 4))[1]
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a[3], b[0]), together, alone)


def test_the_changes_leave_the_dataset_as_it_is():
    with stage(f"{TINY} model=mlp augment.crop=2 augment.flip=true augment.cutout=2") as built:
        images = built.batches.split.examples.inputs
        before = images.copy()
        built.batches.chunk(range(5))
    np.testing.assert_array_equal(images, before)


@pytest.mark.slow
@pytest.mark.parametrize(
    "placement", ["parallel=data", "device=openvino", "device=mindspore_cpu device.threads=1"]
)
def test_every_device_trains_alike_with_all_of_it(placement):
    overrides = f"{TINY} model=mlp train.steps=6 train.ema=0.9 train.class_weights=balanced {ALL}"
    ours, theirs = train(f"{overrides} {placement}").weights, train(overrides).weights
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), ours, theirs)


@pytest.mark.slow
def test_the_average_of_the_weights_is_what_is_kept():
    overrides = f"{TINY} model=mlp"
    with stage(overrides) as built:
        average = built.assembly.network.initial_weights(0).params["head.bias"]
    for steps, decay in (1, 1 / 10), (2, 0.15):
        average = (
            decay * average
            + (1 - decay) * train(f"{overrides} train.steps={steps}").weights["head.bias"]
        )
    np.testing.assert_allclose(
        train(f"{overrides} train.steps=2 train.ema=0.15").weights["head.bias"], average, 1e-5
    )


@pytest.mark.slow
def test_either_cure_helps_on_digits_thinned_to_50_to_1():
    x, y = load_digits(return_X_y=True)
    by_class = [np.flatnonzero(y == digit) for digit in range(10)]
    rows = np.concatenate([own[: 100 if digit < 5 else 2] for digit, own in enumerate(by_class)])
    held_out = np.concatenate([own[100:] for own in by_class])
    np.savez(
        "thin.npz",
        x_train=x[rows].reshape(-1, 8, 8),
        y_train=y[rows],
        x_test=x[held_out].reshape(-1, 8, 8),
        y_test=y[held_out],
    )

    def score(cure):
        base = f"model=mlp dataset=npz dataset.path=thin.npz dataset.val_fraction=0 {cure}"
        return np.mean(
            [train(f"{base} seed={seed}").metrics["test/balanced_accuracy"] for seed in range(2)]
        )

    plain, *cured = map(score, ["", "train.class_weights=balanced", "train.sampling=balanced"])
    print(f"RARE {plain:.3f} {cured}")
    assert min(cured) > plain + 0.02
