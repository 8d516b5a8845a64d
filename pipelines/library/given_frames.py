"""A DataFrame as a run's dataset. It is kept as a Parquet file, so that the run can resume."""

import hashlib
import io
import os
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from ropeway.conf.composer import Composer
from ropeway.conf.overrides import key_of, with_text_quoted
from ropeway.errors import UserError
from ropeway.pipelines.data.readers.tables.formats import FOLDER_KEY
from ropeway.pipelines.launch.from_run import locating
from ropeway.pipelines.system.files import make_shared_folder, write_whole

FOLDER = ".frames"  # in tracking.dir


def with_frame(overrides: Sequence[str], frame: pd.DataFrame) -> list[str]:
    """Saves a frame under the hash of its content, and returns the overrides that read it."""
    if not isinstance(frame, pd.DataFrame):
        raise UserError(f"data is a {type(frame).__name__}. Give a pandas DataFrame.")
    for line in overrides:
        if key_of(line) in ("dataset", "dataset.path") and line != "dataset=table":
            raise UserError(f"{line} and data= both name the data. Keep one.")
    lines = [with_text_quoted(line, sweeping=False) for line in locating(overrides)]
    root, content = Composer().tracking(lines).dir, io.BytesIO()
    try:
        # An index without a name only numbers the rows.
        is_kept = any(frame.index.names)
        table = pa.Table.from_pandas(_with_texts(frame).rename(columns=str), preserve_index=is_kept)
        # The paths of images start from the working folder, wherever the project moves.
        folder = {FOLDER_KEY: os.fsencode(os.path.relpath(Path.cwd(), root / FOLDER))}
        parquet.write_table(table.replace_schema_metadata(table.schema.metadata | folder), content)
    except (pa.ArrowException, ValueError) as error:
        raise UserError(
            f"data cannot be saved as a table: {error.args[-1]}. Give each column one name and one "
            "type."
        ) from None
    file = root / FOLDER / f"{hashlib.sha256(content.getbuffer()).hexdigest()[:16]}.parquet"
    make_shared_folder(file.parent, root)
    if not file.exists():
        write_whole(file, content.getvalue())
    return [
        "dataset=table",
        f"dataset.path={file}",
        *(x for x in overrides if x != "dataset=table"),
    ]


def _with_texts(frame: pd.DataFrame) -> pd.DataFrame:
    """Returns the frame with each column of `Path` objects as text, which Parquet can hold."""
    names = [name for name, x in frame.head(1).items() if any(isinstance(y, Path) for y in x)]
    return frame.astype(dict.fromkeys(names, str))
