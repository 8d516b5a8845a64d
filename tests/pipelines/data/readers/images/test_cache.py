import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ropeway.pipelines.data.readers import image_folder

DAMAGES = {
    "emptied": lambda content: b"",
    "cut short": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: bytes(len(content)),
    "altered": lambda content: content[:-1] + bytes([content[-1] ^ 1]),
    "altered inside": lambda content: content[:120] + content[120:130][::-1] + content[130:],
}


def read():
    return image_folder.load(Path("photos"), None, "auto", channels=None, encoding=None)


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("pattern", ["images", "entries", "*.json", ".checksums"])
def test_a_damaged_cache_is_rebuilt(pattern, damage, tmp_path, monkeypatch):
    monkeypatch.setenv("ROPEWAY_CACHE", str(tmp_path / "cache"))
    pixels = np.random.default_rng(0).integers(0, 256, (40, 6, 6, 3), np.uint8)
    for number, image in enumerate(pixels):
        (tmp_path / f"photos/{number // 20}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"photos/{number // 20}/{number:02}.png")
    before = read().sha256
    files = [file for file in (tmp_path / "cache").rglob(pattern) if file.is_file()]
    for file in files:
        dates = file.stat().st_atime_ns, file.stat().st_mtime_ns  # which a bad disk leaves alone
        file.write_bytes(DAMAGES[damage](file.read_bytes()))
        os.utime(file, ns=dates)
    source = read()
    assert (bool(files), source.sha256) == (True, before)
    assert np.array_equal(source.train.inputs[np.arange(40)], pixels)
