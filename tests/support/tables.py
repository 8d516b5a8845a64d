"""A made-up table with a column of every kind, and a way to read tables as a run does."""

from pathlib import Path

import numpy as np
import pandas as pd

from ropeway.pipelines.data.loading import load_dataset
from tests.support.driving import job


def customers(count=600, seed=0):
    """Whether a customer leaves depends a little on each input, and on a gap in `age` too."""
    random = np.random.default_rng(seed)
    age, spend = random.integers(18, 80, count), random.uniform(5, 2000, count).round(2)
    plan, town = random.integers(0, 3, count), random.integers(0, 40, count)
    days, newsletter = random.integers(0, 1000, count), random.random(count) < 0.5
    lacks_age = random.random(count) < 0.1
    risk = (50 - age) / 15 + (1 - plan) + (town % 2 - 0.5) + days / 500 - newsletter + lacks_age
    return pd.DataFrame(
        {
            "customer_id": [f"{number:04}" for number in range(count)],
            "age": pd.Series(age, dtype="Int64").mask(lacks_age),
            "spend": spend,
            "plan": np.array(["basic", "plus", "première"])[plan],
            "town": [f"Town {number}" for number in town],
            "joined": pd.Timestamp("2022-01-01") + pd.to_timedelta(days, "D"),
            "newsletter": newsletter,
            "remark": [f"Called us, about order {x}" for x in random.integers(0, 10**9, count)],
            "country": "France",
            "churned": np.where(risk + random.normal(0, 0.5, count) > 0.5, "yes", "no"),
        }
    )


def new_customers():
    """With gaps, an unseen plan and town, and the columns in another order."""
    rows = customers(6, seed=1).drop(columns=["churned", "remark", "country"]).iloc[:, ::-1]
    rows["customer_id"] = ["007", "b52", "1e3", "0", "NA", "12.50"]
    rows.loc[0, "age"] = rows.loc[1, "spend"] = rows.loc[2, "town"] = rows.loc[3, "joined"] = None
    rows.loc[4, ["plan", "town"]] = "gold", "Atlantis"
    return rows


def write_customers(folder=Path()):
    customers().to_csv(folder / "customers.csv", index=False)
    new_customers().to_csv(folder / "new_customers.csv", index=False)


def read(content, overrides="", name="t.csv"):
    """The dataset of a DataFrame or a text, once it is saved. None reads what is there."""
    if isinstance(content, str):
        Path(name).write_text(content)
    elif content is not None:
        content.to_csv(name, index=False)
    return load_dataset(job(f"dataset=table dataset.path={name} {overrides}").config.dataset)
