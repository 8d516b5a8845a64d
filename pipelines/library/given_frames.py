"""A DataFrame as a run's dataset. It is kept as a Parquet file, so that the run can resume."""

import hashlib
import io
from collections.abc import Sequence

import pandas as pd
import pyarrow as pa

from ropeway.conf.composer import Composer
from ropeway.conf.overrides import key_of, with_text_quoted
from ropeway.errors import UserError
from ropeway.pipelines.cli.from_run import locating
from ropeway.pipelines.files import make_shared_folder, write_whole

FOLDER = ".frames"  # in tracking.dir


def with_frame(overrides: Sequence[str], frame: pd.DataFrame) -> list[str]:
    """Saves a frame under the hash of its content, and returns the overrides that read it."""
    if not isinstance(frame, pd.DataFrame):
        raise UserError(f"data is a {type(frame).__name__}. Give a pandas DataFrame.")
    for line in overrides:
        if key_of(line) in ("dataset", "dataset.path") and line != "dataset=table":
            raise UserError(f"{line} and data= both name the data. Keep one.")
    content = io.BytesIO()
    try:
        # An index without a name only numbers the rows.
        frame.rename(columns=str).to_parquet(content, index=any(frame.index.names))
    except (pa.ArrowException, ValueError) as error:
        raise UserError(
            f"data cannot be saved as a table: {error.args[-1]}. Give each column one name and one "
            "type."
        ) from None
    lines = [with_text_quoted(line, sweeping=False) for line in locating(overrides)]
    root = Composer().tracking(lines).dir
    file = root / FOLDER / f"{hashlib.sha256(content.getbuffer()).hexdigest()[:16]}.parquet"
    make_shared_folder(file.parent, root)
    if not file.exists():
        write_whole(file, content.getvalue())
    return [
        "dataset=table",
        f"dataset.path={file}",
        *(x for x in overrides if x != "dataset=table"),
    ]
