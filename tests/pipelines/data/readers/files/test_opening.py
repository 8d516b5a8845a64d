from pathlib import Path

import pytest

from ropeway.errors import UserError
from ropeway.pipelines.data.readers import text_folder
from ropeway.pipelines.data.readers.tables.formats import Dialect
from ropeway.pipelines.data.readers.texts import records


@pytest.mark.parametrize(
    "read",
    [
        lambda file, encoding: Dialect(encoding=(encoding,)).open(file),
        lambda file, encoding: text_folder.texts_in([str(file)], (encoding,)),
        lambda file, encoding: [*records.lines(file, encoding)],
    ],
    ids=["table", "text_folder", "text"],
)
@pytest.mark.parametrize("encoding", ["klingon", "rot13"])
def test_every_reader_names_an_unknown_encoding_alike(read, encoding):
    Path("a.txt").write_text("x,label\n1,thé\n", "utf-8")
    with pytest.raises(UserError, match=f"dataset.encoding={encoding} is unknown. Use one such"):
        read(Path("a.txt"), encoding)
