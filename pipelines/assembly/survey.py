"""Looks at a dataset before its model is chosen: which inputs it has, and which encoder suits it.

This happens while the config is composed, so that the stored config states every choice.
"""

import json
import math
import os
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from ropeway.conf.advice import Advice
from ropeway.conf.nested import is_users_target, targets_in
from ropeway.conf.paths import anchored_weights, kind_of_source
from ropeway.conf.schema import Component, DatasetConfig
from ropeway.errors import UserError
from ropeway.interpreter import python_command
from ropeway.pipelines.assembly.factories import resolve_task, task_class
from ropeway.pipelines.data.fields import vocabulary
from ropeway.pipelines.data.fields.image import Image
from ropeway.pipelines.data.fields.layout import Layout
from ropeway.pipelines.data.fields.mask import Mask
from ropeway.pipelines.data.fields.schema import Schema
from ropeway.pipelines.data.fields.tokens import Tokens
from ropeway.pipelines.data.loading import read_dataset
from ropeway.pipelines.data.readers.texts.tokenizer_files import FILES, of_encoder
from ropeway.pipelines.data.refusing import refusing
from ropeway.pipelines.data.splits import Dataset
from ropeway.pipelines.data.words import telling_columns
from ropeway.pipelines.system import hub
from ropeway.pipelines.system.cache import Cache
from ropeway.pipelines.tasks.auto import BUILT_IN

_OPTIONAL_KINDS = ("text", "image")  # of the columns that a table's reader leaves out unless asked
_USUAL_SHARE = 0.72  # of the examples, that are for training
_WELL_READ = 1.6  # tokens for each word, up to which a tokenizer is at home in a text
_UNKNOWN_COSTS = 3  # tokens
_FEWER_TOKENS = 0.85  # with which another tokenizer reads a text better
_FEW_TEXTS = 0.1  # the fraction that may be in another language than the encoder's


def advise(**request: Any) -> Advice | None:
    """Returns the advice for a dataset, or None if its settings or the user's code fail.

    The user's code runs in a process of its own, as it may start JAX before the device is chosen.
    """
    if not any(map(is_users_target, targets_in([request["dataset"], request["task"]]))):
        try:
            return _advice(**request)
        except ValidationError:  # the whole config is checked next
            return None
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "survey.json")).write_text(json.dumps(request))
        variables = os.environ | {"PYTHONBREAKPOINT": "0", "JAX_PLATFORMS": "cpu"}
        command = python_command(f"{__name__}:answer", str(file))
        ended = subprocess.run(
            command, env=variables, stdin=subprocess.DEVNULL, capture_output=True
        )
        found = None if ended.returncode else json.loads(file.read_text())
    return found and Advice(**found | {"remarks": tuple(found["remarks"])})


def answer(file: str) -> None:
    """Replaces the request in a file with its advice."""
    advice = _advice(**json.loads(Path(file).read_text()))
    Path(file).write_text(json.dumps(asdict(advice)))


def _advice(
    dataset: dict[str, Any],
    task: dict[str, Any],
    encoders: list[str],
    needs_text: bool,
    is_plain: bool,
) -> Advice:
    """`encoders` are the weights to choose among. A plain model reads no text and no image."""
    data, optional = _read(dataset, task, () if is_plain else _OPTIONAL_KINDS)
    settings, remarks = dict[str, Any](), []
    schema = data.source.schema
    texts = list(schema.text.columns) if schema.text else []
    if "text" in optional and texts:
        kept = telling_columns(data) or (texts if needs_text else [])
        if idle := [name for name in texts if name not in kept]:
            remarks.append(
                f"the text in {', '.join(idle)} is left out, as it adds little to the other "
                "columns (dataset.text_columns would read it)"
            )
        texts = kept
        settings |= {"dataset.text_columns": _as_set(texts, schema.layout)} if texts else {}
    images = [field.name for field in schema.inputs if isinstance(field, Image)]
    if "image" in optional and images and len(schema.inputs) > 1:
        settings["dataset.image_columns"] = _as_set(images, schema.layout)
    if texts and schema.text and encoders[1:]:
        chosen = data.train.texts[:, [schema.text.columns.index(name) for name in texts]]
        try:
            best = _encoder_for(vocabulary.sample_of(chosen.flat), encoders)
            settings["model.pretrained"] = best
            remarks += [f"{best} knows the text better than {encoders[0]}"] * (best != encoders[0])
        except UserError as error:  # not every pipeline needs an encoder
            remarks.append(f"the encoders could not be compared, so it is the first: {error}")
    rows = min(round(_USUAL_SHARE * len(data.source.train)), dataset.get("limit") or math.inf)
    kind = "text" if texts else _kind(schema)
    return Advice(kind, settings, tuple(remarks), int(rows), _task_name(task, data))


def _task_name(task: dict[str, Any], data: Dataset) -> str:
    with suppress(UserError):  # which is raised again if the pipeline needs a task
        target = resolve_task(Component(**task), data).target
        return next((name for name, x in BUILT_IN.items() if x == target), "")
    return ""


def _read(
    dataset: dict[str, Any], task: dict[str, Any], optional: Sequence[str]
) -> tuple[Dataset, list[str]]:
    """Returns the data, and those optional kinds of column that were read without being set."""

    @refusing()
    def read(kinds: list[str]) -> tuple[Dataset, list[str]]:
        unhashed = {"fingerprint": dataset.get("fingerprint") or ""}
        config = DatasetConfig.model_validate(
            dataset | ({"optional_kinds": kinds} if kinds else {})
        )
        given = config.model_copy(update=unhashed), task_class(Component(**task)).label_kind
        return read_dataset(*given, Cache(), None, keep_going=True), kinds

    unset = [x for x in optional if dataset.get(f"{x}_columns", ()) is None]
    if "image" in unset:
        with suppress(UserError):  # the files may be absent, and their names only ids
            return read(unset)
    return read([kind for kind in unset if kind != "image"])


def _kind(schema: Schema) -> str:
    """Returns what the data holds, if any text is left out."""
    if isinstance(schema.label, Tokens | Mask):
        return "masks" if isinstance(schema.label, Mask) else "a corpus"
    first, *others = (field for field in schema.inputs if field is not schema.text)
    if others or schema.is_dict:
        return "several kinds of input"
    like = first.arrays.get(first.name)
    return "images" if like and like.kind == "image" else "features"


def _as_set(names: Sequence[str], layout: Layout | None) -> list[str | int]:
    """Returns columns as a setting names them: by their headings, unless that is ambiguous."""
    assert layout
    positions = dict(zip(layout.names, layout.positions, strict=True))
    others = [name for name, _ in layout.left_out] + [x.rpartition(".")[0] for x in layout.names]

    def is_clear(name: str) -> bool:
        is_repeated = name in others or name.rpartition(".")[2].isdecimal()
        return bool(layout.has_header and name and not is_repeated)

    return [name if is_clear(name) else positions[name] for name in names]


def _encoder_for(texts: list[str], encoders: list[str]) -> str:
    """Returns the first encoder, unless a later one reads many texts in fewer tokens."""
    best, *others = encoders
    words = np.array([len(vocabulary.words_in(text)) for text in texts])
    costs = _costs(texts, best)
    for name in others:
        if np.count_nonzero(costs > _WELL_READ * words) <= _FEW_TEXTS * len(texts):
            break
        theirs = _costs(texts, name)
        if np.count_nonzero(theirs < _FEWER_TOKENS * costs) > _FEW_TEXTS * len(texts):
            best, costs = name, theirs
    return best


def _costs(texts: list[str], encoder: str) -> np.ndarray:
    """Returns the number of tokens in each text, in which an unknown one counts several times."""
    is_local = kind_of_source(source := anchored_weights(encoder)) == "file"
    folder = Path(source) if is_local else hub.download("model.pretrained", source, FILES)
    tokenizer = of_encoder(folder, encoder)
    unknown = tokenizer.special_ids("unk_token")
    weighed = (
        np.where(np.isin(ids, unknown), _UNKNOWN_COSTS, 1) for ids in tokenizer.encode_all(texts)
    )
    return np.array([x.sum() for x in weighed])
