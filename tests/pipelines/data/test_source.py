"""The hash of a source."""

import numpy as np

from ropeway.pipelines.data.source import Examples, Source


def test_the_hash_sees_the_last_pixel_the_labels_and_the_names(tmp_path):
    inputs, labels = np.zeros((30_000, 28, 28), np.uint8), np.zeros(30_000, int)

    def sha(inputs=inputs, labels=labels, names=("a", "b")):
        return Source(Examples(inputs, labels), names).sha256

    changed = inputs.copy()
    changed[-1, -1, -1] = 1
    np.save(tmp_path / "x.npy", inputs)
    assert sha(np.load(tmp_path / "x.npy", mmap_mode="r"), labels.astype(np.uint8)) == sha()
    assert len({sha(), sha(changed), sha(labels=labels + 1), sha(names=("a", "c"))}) == 4
