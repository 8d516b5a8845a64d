"""The data files of the project in a release's fixtures, with new examples to predict."""

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.datasets import load_digits

from tests.support.texts import prose, write_llama


def write_data(folder):
    """Writes all of them into the project's folder."""
    random = np.random.RandomState(0)
    _write_photos(folder, random)
    _write_customers(folder, random)
    _write_cells(folder, random)
    (folder / "story.txt").write_text(prose(words=600))
    write_llama(folder / "llama", tie_word_embeddings=True)
    np.save(folder / "new_digits.npy", load_digits().images[:6, ..., None].astype(np.uint8))
    sensors = random.normal(size=(6, 5, 3)) * [1000, 1, 0.1] + [5000, 0, 0]
    np.save(folder / "new_sensors.npy", sensors.astype(np.float32))


def _save(file, pixels):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).save(file)


def _write_photos(folder, random):
    """Writes tinted noise in several sizes, which the reader must scale and pad."""
    for n in range(54):
        pixels = 32 * random.randint(6, size=(6 + n % 4, 8, 3))
        pixels[..., n % 3] += 64
        place = f"photos/{('red', 'green', 'blue')[n % 3]}" if n < 48 else "new_photos"
        _save(folder / place / f"{n:02}.png", pixels)


def _write_customers(folder, random):
    """Writes a table with an id, numbers, few and many words, booleans, dates and gaps."""
    count = 126
    left = np.arange(count) % 2
    days = random.randint(400, size=count) + 200 * left
    table = pd.DataFrame(
        {
            "customer": [f"C{n:03}" for n in range(count)],
            "age": random.normal(45 - 10 * left, 8).round(),
            "spend": random.lognormal(4 + left, 1).round(2),
            "plan": np.array(["basic", "plus", "family"])[left + random.randint(2, size=count)],
            "town": random.choice(["Aden", "Bern", "Cork", "Doha", "Essen", "Faro"], count),
            "newsletter": random.choice(["yes", "no"], count),
            "joined": (np.datetime64("2023-01-01") + days).astype(str),
            "left": np.array(["stayed", "went"])[left],
        }
    )
    for start, column in enumerate(["age", "plan", "joined"]):
        table.loc[start::11, column] = None  # which leaves a gap of each kind in the new rows too
    table.loc[count - 1, "town"] = "Graz"  # which training never sees
    table[:-6].to_csv(folder / "customers.csv", index=False)
    table[-6:].drop(columns="left").to_csv(folder / "new_customers.csv", index=False)


def _write_cells(folder, random):
    """Writes bright squares with masks of 0 and 255, larger than the model's images."""
    for n in range(34):
        mask = np.zeros((10, 12), int)
        top, left = random.randint(6, size=2)
        mask[top : top + 5, left : left + 6] = 255
        pixels = mask // 2 + 32 * random.randint(4, size=mask.shape)
        _save(folder / ("cells/images" if n < 32 else "new_cells") / f"{n:02}.png", pixels)
        if n < 32:
            _save(folder / "cells/masks" / f"{n:02}.png", mask)
