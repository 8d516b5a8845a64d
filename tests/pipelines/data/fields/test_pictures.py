import io
import struct
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ropeway.pipelines.data.fields import pictures

# Black at the top left, on white: every turn and mirror of it differs.
CORNER = np.full((16, 32), 255, np.uint8)
CORNER[:8, :8] = 0


def seen(image, name, layout=(16, 32, 1, "pad"), **options):
    image.save(name, **options)
    return pictures.decode(name, pictures.ImageFormat(*layout)).squeeze().astype(int)


def test_a_jpeg_stored_sideways_is_upright():
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise for viewing
    assert np.abs(seen(Image.fromarray(np.rot90(CORNER)), "a.jpg", exif=exif) - CORNER).max() < 9
    assert pictures.describe("a.jpg") == (16, 32, True)


@pytest.mark.parametrize("ink", [0, 255])
def test_a_drawing_on_a_transparent_ground_can_be_seen(ink):
    drawing = np.dstack([np.full_like(CORNER, ink)] * 3 + [255 - CORNER])
    assert (seen(Image.fromarray(drawing), "a.png") == (255 - CORNER if ink else CORNER)).all()


GREYS = np.maximum(CORNER // 2, 40)


@pytest.mark.parametrize(
    ("image", "name"),
    [
        (Image.fromarray(GREYS.astype(np.uint16) * 257), "a.png"),
        (Image.fromarray(GREYS.astype(np.uint16) * 257), "a.tif"),
        (Image.fromarray(GREYS.astype(np.uint16) * 257), "a.pgm"),
        (Image.fromarray(np.float32(GREYS / 255)), "a.tif"),
        (Image.fromarray(GREYS).convert("CMYK"), "a.jpg"),
        (Image.fromarray(GREYS).convert("P"), "a.gif"),
        (Image.fromarray(GREYS).convert("LA"), "a.png"),
        (Image.fromarray(GREYS).convert("RGB"), "a.bmp"),
    ],
)
def test_modes_and_depths_look_alike(image, name):
    assert np.abs(seen(image, name) - GREYS).max() < 4


@pytest.mark.parametrize("name", ["a.png", "a.pgm"])
def test_a_dark_image_of_16_bits_stays_dark(name):
    assert (seen(Image.fromarray(np.full((16, 32), 300, np.uint16)), name) == 1).all()


@pytest.mark.parametrize(
    ("fit", "black"), [("pad", 32 * 16 + 64), ("stretch", 8 * 16), ("crop", 0)]
)
def test_fits(fit, black):
    assert (seen(Image.fromarray(CORNER), "a.png", (32, 32, 1, fit)) < 128).sum() == black


def test_a_header_that_claims_too_many_pixels_is_refused():
    Image.fromarray(CORNER).save(buffer := io.BytesIO(), "PNG")
    png = buffer.getvalue()
    header = png[12:16] + struct.pack(">II", 12_000, 12_000) + png[24:29]
    Path("a.png").write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    with pytest.raises(pictures.Unreadable, match="over 120,000,000 pixels"):
        pictures.decode("a.png", pictures.ImageFormat(8, 8, 1, "pad"))


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "GIF"])
def test_any_bytes_give_a_picture_or_our_own_error(kind):
    Image.fromarray(CORNER).save(buffer := io.BytesIO(), kind)
    whole = buffer.getvalue()

    @given(st.integers(0, len(whole)), st.binary(max_size=4), st.booleans())
    def check(place, noise, cut):
        Path("a.png").write_bytes(
            whole[:place] + noise + (b"" if cut else whole[place + len(noise) :])
        )
        with suppress(pictures.Unreadable):
            assert pictures.decode("a.png", pictures.ImageFormat(8, 8, 3, "pad")).shape == (8, 8, 3)

    check()
