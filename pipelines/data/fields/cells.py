"""Parsing one column's cells as numbers, booleans, dates or categories, in any usual spelling."""

import re
import unicodedata
import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Decimal = Literal[".", ","]
STRAY = np.inf  # the value of a cell that is not of the column's kind. A gap is NaN
GAP = r"|\?|NA|<NA>|NaT|\\N|(?i:n/a|nan|null|#n/?[av])|#\S+[!?]"
_GAP_AMONG_AMOUNTS = r"(?i:na|none)"  # in a column of words, these may be real values
_SAMPLED_ROWS = 200
_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "t", "y", "1", "1.0"), 1.0),
    **dict.fromkeys(("false", "no", "f", "n", "0", "0.0"), 0.0),
}
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[A-Za-z]*\.?"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_TIME = r"(?:,?[ T]+\d\d?:\d\d[\d:.,]* ?(?i:[ap]m)? ?(?:Z|UTC|[-+]\d\d:?(?:\d\d)?)?)?"
_YEAR_FIRST = rf"\d{{4}}(?:[-/.]\d\d?[-/.]\d\d?|[- ]{_MONTH}[- ]\d\d?)"
_YEAR_LAST = r"\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?[-/]\d\d?[-/]\d\d|\d\d\.\d\d\.\d\d"
# A day and a month's name, in either order, perhaps after a weekday.
_DAY_MONTH = rf"(?:[A-Za-z]+,? )?(?:{_DAY}[-/. ]*{_MONTH},?[-/ ]?|{_MONTH} +{_DAY},?[- ])"
_YEAR = r"(?:19|20)\d\d"
_NO_DAY = rf"{_YEAR}[-/](?:0[1-9]|1[0-2])|{_MONTH}[- ]{_YEAR}"
_YEAR_AFTER_TIME = rf"{_DAY_MONTH}[\d:]{{8}} (?:UTC )?{_YEAR}"
DATE = (
    rf"(?:{_YEAR_FIRST}|{_YEAR_LAST}|{_DAY_MONTH}\d\d(?:\d\d)?){_TIME}|{_NO_DAY}|{_YEAR_AFTER_TIME}"
)
_BEFORE_SHORT_YEAR = rf"\d\d?[-/.]\d\d?[-/.]|{_DAY_MONTH}"
_CENTURIES = {"20": r"[0-3]\d", "19": r"69|[7-9]\d"}  # 40 to 68 could be of either century


def number_pattern(decimal: Decimal) -> str:
    """Returns a pattern for numbers with this decimal mark. Thousands must group by three."""
    grouped = rf"[1-9]\d{{0,2}}(?:{_separator(decimal)}\d{{3}})+(?:\{decimal}\d*)?"
    return rf"[-+−]?(?:{grouped}|(?:\d+\{decimal}?\d*|\{decimal}\d+)(?:[eE][-+]?\d+)?)"  # noqa: RUF001


def _separator(decimal: Decimal) -> str:
    return f"[{',' if decimal == '.' else '.'}'\u2019 \u00a0\u202f]"


class AmbiguousCell(ValueError):
    """The error for a cell that can be read in two ways. Its `row` counts from 0."""

    def __init__(self, row: int, readings: str, fix: str) -> None:
        super().__init__(readings)
        self.row, self.fix = row, fix


class Distinct(NamedTuple):
    """A column's distinct cells, trimmed, and for each row the index of its cell among them."""

    texts: pa.Array
    rows: np.ndarray

    @classmethod
    def of(cls, values: pa.ChunkedArray) -> "Distinct":
        """Finds the distinct cells of a column of any type."""
        is_float = pa.types.is_floating(values.type)
        values = values if is_float else values.cast(pa.string())
        encoded = values.dictionary_encode("encode").combine_chunks()
        cells = encoded.dictionary
        texts = cells.cast(pa.string())
        if is_float:  # integers with gaps arrive as floats, which Arrow may spell as 1.2e+10
            whole = cells.cast(pa.int64(), safe=False)
            are_whole = pc.equal(whole.cast(cells.type, safe=False), cells)
            texts = pc.if_else(are_whole, whole.cast(pa.string()), texts)
        return cls(pc.utf8_trim_whitespace(texts.fill_null("")), encoded.indices.to_numpy())


class Cells:
    """The cells of one column, of any Arrow type. Slow work is done once per distinct cell."""

    def __init__(self, values: pa.ChunkedArray, missing_values: Collection[str] = ()) -> None:
        self.values, self.missing_values = values, missing_values

    def __len__(self) -> int:
        return len(self.values)

    def read_ahead(self) -> None:
        """Fills the slowest caches now, so that threads can do so for several columns at once."""
        # This bypasses `cached_property`, which before Python 3.12 has one lock for all objects.
        self.plain_numbers = self._parse_plain_numbers()
        if self.plain_numbers is None:
            self.distinct = Distinct.of(self.values)

    def text(self, row: int) -> str:
        """Returns one row's cell as trimmed text."""
        return self.distinct.texts[self.distinct.rows[row]].as_py()

    @cached_property
    def distinct(self) -> Distinct:
        return Distinct.of(self.values)

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of rows that have each distinct cell."""
        return np.bincount(self.distinct.rows, minlength=len(self.distinct.texts))

    def match(self, pattern: str) -> np.ndarray:
        """Returns, for each distinct cell, whether the whole cell matches the pattern."""
        found = pc.match_substring_regex(self.distinct.texts, f"^(?s:{pattern})$")
        return found.to_numpy(zero_copy_only=False)

    def first_row(self, chosen: np.ndarray) -> int:
        """Returns the first row whose cell is in `chosen`, a mask over the distinct cells."""
        return int(chosen[self.distinct.rows].argmax())

    def gaps(self, *, na_is_value: bool = False, among_words: bool = True) -> np.ndarray:
        """Returns, for each distinct cell, whether it stands for a missing value.

        With `na_is_value`, NA is not missing. Without `among_words`, "na" and "none" are missing
        too.
        """
        custom = [
            re.sub(r"[^\w\s]", lambda x: f"\\x{{{ord(x[0]):x}}}", x) for x in self.missing_values
        ]
        custom = [x + r"(?:[.,]0+)?" * x[-1:].isdigit() for x in custom]
        gaps = self.match("|".join([GAP, *custom, *([] if among_words else [_GAP_AMONG_AMOUNTS])]))
        return gaps & ~self.match("NA") if na_is_value else gaps

    @cached_property
    def plain_numbers(self) -> np.ndarray | None:
        """The values if Arrow's own fast parser reads every cell as a number, and else None."""
        return self._parse_plain_numbers()

    def _parse_plain_numbers(self) -> np.ndarray | None:
        if not self.missing_values and not pa.types.is_temporal(self.values.type):
            with suppress(pa.ArrowException):
                # A sample is tried first, because each cell that fails is slow.
                self.values[:_SAMPLED_ROWS].cast(pa.float64(), safe=False)
                numbers = np.empty(len(self))
                ends = np.cumsum([len(chunk) for chunk in self.values.chunks], dtype=int)
                for chunk, target in zip(self.values.chunks, np.split(numbers, ends), strict=False):
                    target[:] = chunk.cast(pa.float64(), safe=False)  # fits in the CPU's cache
                return numbers
        return None

    @cached_property
    def decimal(self) -> Decimal | None:
        """The decimal mark that the cells use, or None if all are ambiguous, as 1,234 is."""
        if shown := Cells(self.values[:_SAMPLED_ROWS])._commoner_decimal():
            return shown
        if self.plain_numbers is None:
            return self._commoner_decimal()
        with_point = pc.match_substring(self.values.cast(pa.string()), ".")
        return Cells(self.values.filter(with_point))._commoner_decimal()

    def _commoner_decimal(self) -> Decimal | None:
        point, comma = self.match(number_pattern(".")), self.match(number_pattern(","))
        if (point == comma).all():
            return None
        return "." if self.counts @ point >= self.counts @ comma else ","

    def numbers(
        self, decimal: Decimal | None, guess_decimal: Callable[[str], Decimal | None]
    ) -> np.ndarray:
        """Returns each row's number, with NaN for a gap and `STRAY` for any other cell.

        If the column leaves its decimal mark in doubt, `guess_decimal` is asked, with an ambiguous
        cell.
        """
        if pa.types.is_string(self.values.type) or pa.types.is_large_string(self.values.type):
            decimal = decimal or self.decimal or self._resolve_decimal(guess_decimal)
        else:
            decimal = "."
        if decimal == "." and self.plain_numbers is not None:
            return self.plain_numbers
        gaps = self.gaps(among_words=False)
        are_numbers = self.match(number_pattern(decimal)) & ~gaps
        texts = self.distinct.texts.filter(are_numbers)
        texts = pc.replace_substring_regex(texts, rf"{_separator(decimal)}|^\+", "")
        texts = pc.replace_substring(pc.replace_substring(texts, ",", "."), "\u2212", "-")
        values = np.where(gaps, np.nan, STRAY)
        values[are_numbers] = texts.cast(pa.float64()).to_numpy()
        return values[self.distinct.rows]

    def _resolve_decimal(self, guess_decimal: Callable[[str], Decimal | None]) -> Decimal:
        pattern = r"^\s*[-+]?[1-9]\d{0,2}[.,]\d{3}\s*$"
        row = pc.index(pc.match_substring_regex(self.values, pattern), True).as_py()
        if not (decimal := "." if row < 0 else guess_decimal(self.text(row))):
            fix = "Set dataset.decimal=. or dataset.decimal=, to say which"
            raise AmbiguousCell(row, "a fraction or thousands", fix)
        return decimal

    def booleans(self) -> np.ndarray:
        """Returns 1 for each row with true or yes, 0 for false or no, and else NaN or `STRAY`."""
        words = pc.utf8_lower(self.distinct.texts).to_pylist()
        values = np.array([_BOOLEANS.get(word, STRAY) for word in words])
        return np.where(self.gaps(among_words=False), np.nan, values)[self.distinct.rows]

    def day_first(self) -> bool | None:
        """Returns whether dates such as 01/02/2024 begin with the day, or None if unclear."""
        above_12 = r"(?:1[3-9]|[23]\d)"
        days = self.counts @ self.match(rf"{above_12}[-/.]\d\d?[-/.].*|\d\d?\.\d\d?\..*")
        months = self.counts @ self.match(rf"\d\d?[-/.]{above_12}[-/.].*")
        return bool(days > months) if (days or months) and not self._may_begin_with_year() else None

    def _may_begin_with_year(self) -> bool:
        """Returns whether, in dates such as 22-03-05, the day seems to be the last number."""
        pattern = rf"^(?P<first>\d\d)[-/.](?P<month>\d\d)[-/.](?P<last>\d\d){_TIME}$"
        found = pc.extract_regex(self.distinct.texts, pattern).drop_null().flatten()
        first, month, last = (np.unique(x.cast(pa.int64())) for x in found)
        return bool(len(last) > len(first) and month.max() <= 12 and last.max() <= 31)

    def _with_centuries(self) -> pa.Array:
        """Returns the distinct cells with four-digit years. pandas would go by today's date."""
        if (doubtful := self.match(rf"(?:{_BEFORE_SHORT_YEAR})(?:[45]\d|6[0-8]){_TIME}")).any():
            fix = "Write the years with four digits"
            raise AmbiguousCell(self.first_row(doubtful), "of the last century or of this one", fix)
        texts = self.distinct.texts
        for century, years in _CENTURIES.items():
            pattern = rf"^({_BEFORE_SHORT_YEAR})({years})({_TIME})$"
            texts = pc.replace_substring_regex(texts, pattern, rf"\1{century}\2\3")
        return texts

    def dates(self, day_first: bool | None) -> np.ndarray:
        """Returns each row's date in days since 1970. A time with a zone is converted to UTC."""
        import pandas as pd
        from pandas.tseries.api import guess_datetime_format

        gaps, year_last = self.gaps(among_words=False), self.match(f"(?:{_YEAR_LAST}){_TIME}")
        day_first = self.day_first() if day_first is None else day_first
        if day_first is None and year_last.any():
            orders = "day, month or year" if self._may_begin_with_year() else "day or month"
            fix = "Set dataset.day_first=true or false, or write dates as 2024-12-31"
            raise AmbiguousCell(self.first_row(year_last), f"{orders} first", fix)
        # The month is moved to the front, because pandas treats `dayfirst` only as a preference.
        swapped = r"\2/\1/" if day_first else r"\1/\2/"
        texts = pc.replace_substring_regex(
            self._with_centuries(), r"^(\d\d?)[-/.](\d\d?)[-/.]", swapped
        )
        texts, values = pd.Series(texts.to_pandas()), np.where(gaps, np.nan, STRAY)
        unparsed = self.match(rf"{DATE}|\d{{8}}") & ~gaps
        unparsed &= ~texts.str.match(r"(?:1[3-9]|[2-9]\d)/\d").to_numpy(bool)  # no such month
        with warnings.catch_warnings(action="ignore"):  # about the formats that it tries
            usual = guess_datetime_format(texts[unparsed].iloc[0]) if unparsed.any() else None
            for spelling in filter(None, ["ISO8601", usual, "mixed"]):  # the last is the slowest
                rest = texts[unparsed]
                moments = pd.to_datetime(rest, format=spelling, errors="coerce", utc=True)
                days = moments.dt.tz_localize(None).to_numpy("M8[ms]") - np.datetime64(0, "ms")
                values[unparsed] = np.nan_to_num(days / np.timedelta64(1, "D"), nan=STRAY)
                unparsed &= values == STRAY
        return values[self.distinct.rows]

    def categories(self, *, na_is_value: bool = False) -> list[str | None]:
        """Returns the category of each distinct cell, or None for a gap."""
        texts, gaps = self.distinct.texts.to_pylist(), self.gaps(na_is_value=na_is_value)
        return [None if is_gap else _category(x) for x, is_gap in zip(texts, gaps, strict=True)]


def _category(text: str) -> str:
    """Normalises a category's spacing and case, and spells 007 and 7.0 as 7.

    A single letter keeps its case.
    """
    if whole := re.fullmatch(r"(-?)0*(\d+)(?:[.,]0+)?", text):
        return whole[1] + whole[2]
    text = " ".join(unicodedata.normalize("NFKC", text).split())
    return text.casefold() if len(text) > 1 else text
