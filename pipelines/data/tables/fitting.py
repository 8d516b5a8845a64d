"""Fitting a table's encoding to the training split, and encoding every split with it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from ropeway.pipelines.data.source import Examples
from ropeway.pipelines.data.splits import Dataset
from ropeway.pipelines.data.tables.encoding import Column, Encoding

# A category needs this many rows for its own embedding. Rarer ones train the rare code's embedding.
_FEWEST_ROWS = 3
_MOST_CATEGORIES = 100_000
_MEASURED_ROWS = 100_000  # for a median


class Encoded:
    """An array of model inputs that encodes a table's rows only when they are indexed."""

    def __init__(self, values: np.ndarray, encode: Callable[[np.ndarray], np.ndarray]) -> None:
        self._values, self._encode = values, encode
        empty = encode(values[:0])
        self.shape, self.dtype = (len(values), *empty.shape[1:]), empty.dtype

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray:
        return self._encode(self._values[rows])


def fit_encoding(raw_encoding: Encoding, values: np.ndarray, rows: np.ndarray) -> Encoding:
    """Fits an encoding to these rows. `raw_encoding` lists the categories that `values` codes."""
    has_gaps = np.isnan(values)[rows].any(axis=0).tolist()
    sample = values[rows[:: -(-len(rows) // _MEASURED_ROWS)]]

    def fitted(index: int, column: Column) -> Column:
        column = replace(column, has_indicator=has_gaps[index])
        present = sample[:, index] if column.kind in ("number", "boolean") else values[rows, index]
        present = present[~np.isnan(present)]
        if column.kind == "category":
            return _with_common_categories(column, present, raw_encoding.one_hot_limit)
        if not len(present):
            return replace(column, fill=0.0)
        span = (
            (float(present.min()), float(present.max())) if column.kind == "date" else column.span
        )
        return replace(column, fill=float(np.quantile(present, 0.5, method="lower")), span=span)

    return replace(
        raw_encoding, columns=tuple(fitted(*pair) for pair in enumerate(raw_encoding.columns))
    )


def _with_common_categories(column: Column, codes: np.ndarray, one_hot_limit: int) -> Column:
    counts = np.bincount(codes.astype(np.int64), minlength=len(column.categories) + 1)[1:]
    fewest = _FEWEST_ROWS if np.count_nonzero(counts) > one_hot_limit else 1
    order = np.argsort(-counts, kind="stable")[:_MOST_CATEGORIES]  # so the commonest has code 1
    are_common = counts[order] >= min(fewest, max(1, counts.max(initial=0)))
    kept = tuple(column.categories[index] for index in order[are_common])
    return replace(column, categories=kept, fill=1.0, is_embedded=len(kept) > one_hot_limit)


def _with_bounds(encoding: Encoding, values: np.ndarray) -> Encoding:
    """Bounds each number at one width of its range beyond that range. A constant stays constant.

    A network's output grows without limit outside its data, so one typo would give any prediction.
    """
    lows, highs = np.fmin.reduce(values).tolist(), np.fmax.reduce(values).tolist()

    def bounded(column: Column, low: float, high: float) -> Column:
        if column.kind not in ("number", "boolean"):
            return column
        low, high = (column.fill or 0.0,) * 2 if np.isnan(low) else (low, high)
        return replace(column, bounds=(2 * low - high, 2 * high - low))

    return replace(encoding, columns=tuple(map(bounded, encoding.columns, lows, highs)))


def encode_dataset(data: Dataset, trained_with: Encoding | None, *, is_bounded: bool) -> Dataset:
    """Returns a table's splits as model inputs, encoded by `trained_with` or by a new encoding."""
    raw, raw_encoding = data.source, data.source.table
    assert raw_encoding
    encoding = trained_with or fit_encoding(raw_encoding, raw.train.inputs, data.train.rows)
    if is_bounded:  # also under pretrained weights, which go on to learn from this data
        encoding = _with_bounds(encoding, raw.train.inputs[data.train.rows])
    recodings = {
        index: np.r_[np.nan, fitted.codes(raw_column.categories)]
        for index, (raw_column, fitted) in enumerate(
            zip(raw_encoding.columns, encoding.columns, strict=True)
        )
        if raw_column.kind == "category"
    }

    def encode(encoder: Callable[[np.ndarray], np.ndarray], values: np.ndarray) -> np.ndarray:
        values = values.copy()
        for index, codes in recodings.items():
            values[:, index] = codes[np.nan_to_num(values[:, index]).astype(np.int64)]
        return encoder(values)

    def with_inputs(examples: Examples) -> Examples:
        values = examples.inputs
        if encoding.is_identity and not np.isnan(values).any():
            return examples
        fields = {
            name: Encoded(values, partial(encode, encoder))
            for name, encoder in encoding.encoders.items()
        }
        return replace(examples, inputs=fields.get("inputs", fields), raw=examples)

    encoded_examples = {examples: with_inputs(examples) for examples in raw.parts.values()}
    by_name = {name: encoded_examples[examples] for name, examples in raw.parts.items()}
    source = replace(raw.with_parts(by_name), table=encoding, raw=raw)
    splits = {
        name: replace(x, examples=encoded_examples[x.examples]) for name, x in data.splits.items()
    }
    return replace(data, source=source).with_splits(splits)
