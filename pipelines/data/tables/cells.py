"""One column's cells as numbers, booleans, dates or categories, however they are spelled."""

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
_GAP_AMONG_AMOUNTS = r"(?i:na|none)"  # which among words may be meant
_SAMPLED = 200
_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "t", "y", "1", "1.0"), 1.0),
    **dict.fromkeys(("false", "no", "f", "n", "0", "0.0"), 0.0),
}
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[A-Za-z]*\.?"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_TIME = r"(?:,?[ T]+\d\d?:\d\d[\d:.,]* ?(?i:[ap]m)? ?(?:Z|UTC|[-+]\d\d:?(?:\d\d)?)?)?"
_YEAR_FIRST = rf"\d{{4}}(?:[-/.]\d\d?[-/.]\d\d?|[- ]{_MONTH}[- ]\d\d?)"
_YEAR_LAST = r"\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?[-/]\d\d?[-/]\d\d|\d\d\.\d\d\.\d\d"
_NAMED = rf"(?:[A-Za-z]+,? )?(?:{_DAY}[-/. ]*{_MONTH},?[-/ ]?|{_MONTH} +{_DAY},?[- ])"
_YEAR = r"(?:19|20)\d\d"
_NO_DAY = rf"{_YEAR}[-/](?:0[1-9]|1[0-2])|{_MONTH}[- ]{_YEAR}"
_YEAR_AFTER_TIME = rf"{_NAMED}[\d:]{{8}} (?:UTC )?{_YEAR}"
DATE = rf"(?:{_YEAR_FIRST}|{_YEAR_LAST}|{_NAMED}\d\d(?:\d\d)?){_TIME}|{_NO_DAY}|{_YEAR_AFTER_TIME}"
_BEFORE_SHORT_YEAR = rf"\d\d?[-/.]\d\d?[-/.]|{_NAMED}"
_CENTURIES = {"20": r"[0-3]\d", "19": r"69|[7-9]\d"}  # the years between could be of either


def number_pattern(decimal: Decimal) -> str:
    """Returns a pattern for numbers with this decimal mark. Thousands must group by three."""
    grouped = rf"[1-9]\d{{0,2}}(?:{_separator(decimal)}\d{{3}})+(?:\{decimal}\d*)?"
    return rf"[-+−]?(?:{grouped}|(?:\d+\{decimal}?\d*|\{decimal}\d+)(?:[eE][-+]?\d+)?)"  # noqa: RUF001


def _separator(decimal: Decimal) -> str:
    return f"[{',' if decimal == '.' else '.'}'\u2019 \u00a0\u202f]"


class Doubt(ValueError):
    """The error for a cell that can be read in two ways, with its row from 0."""

    def __init__(self, row: int, readings: str, fix: str) -> None:
        super().__init__(readings)
        self.row, self.fix = row, fix


class Distinct(NamedTuple):
    """A column's distinct cells, trimmed, and the index among them of each row's."""

    texts: pa.Array
    rows: np.ndarray

    @classmethod
    def of(cls, values: pa.ChunkedArray) -> "Distinct":
        is_float = pa.types.is_floating(values.type)
        encoded = (values if is_float else values.cast(pa.string())).dictionary_encode("encode")
        cells = (encoded := encoded.combine_chunks()).dictionary
        texts = cells.cast(pa.string())
        if is_float:  # as a gap makes of whole numbers, of which Arrow spells long ones as 1.2e+10
            whole = cells.cast(pa.int64(), safe=False)
            are_whole = pc.equal(whole.cast(cells.type, safe=False), cells)
            texts = pc.if_else(are_whole, whole.cast(pa.string()), texts)
        return cls(pc.utf8_trim_whitespace(texts.fill_null("")), encoded.indices.to_numpy())


class Cells:
    """A column of any Arrow type. Whatever is slow is done once for each distinct cell."""

    def __init__(self, values: pa.ChunkedArray, missing_values: Collection[str] = ()) -> None:
        self.values, self.missing_values = values, missing_values

    def __len__(self) -> int:
        return len(self.values)

    def read_ahead(self) -> None:
        """Does the slowest step now, so that threads can do it for several columns at once."""
        # Not through the properties, which before Python 3.12 have one lock for all objects.
        self.plain_numbers = self._parsed()
        if self.plain_numbers is None:
            self.distinct = Distinct.of(self.values)

    def text(self, row: int) -> str:
        return self.distinct.texts[self.distinct.rows[row]].as_py()

    @cached_property
    def distinct(self) -> Distinct:
        return Distinct.of(self.values)

    @cached_property
    def counts(self) -> np.ndarray:
        """How many rows have each distinct cell."""
        return np.bincount(self.distinct.rows, minlength=len(self.distinct.texts))

    def match(self, pattern: str) -> np.ndarray:
        """Whether each distinct cell matches as a whole."""
        found = pc.match_substring_regex(self.distinct.texts, f"^(?s:{pattern})$")
        return found.to_numpy(zero_copy_only=False)

    def first_row(self, chosen: np.ndarray) -> int:
        """The first row that has one of the chosen distinct cells."""
        return int(chosen[self.distinct.rows].argmax())

    def gaps(self, *, na_is_value: bool = False, among_words: bool = True) -> np.ndarray:
        """Whether each distinct cell means that there is no value."""
        own = [
            re.sub(r"[^\w\s]", lambda x: f"\\x{{{ord(x[0]):x}}}", x) for x in self.missing_values
        ]
        own = [x + r"(?:[.,]0+)?" * x[-1:].isdigit() for x in own]
        gaps = self.match("|".join([GAP, *own, *([] if among_words else [_GAP_AMONG_AMOUNTS])]))
        return gaps & ~self.match("NA") if na_is_value else gaps

    @cached_property
    def plain_numbers(self) -> np.ndarray | None:
        """The values, if all are numbers that Arrow reads by itself, which is quick."""
        return self._parsed()

    def _parsed(self) -> np.ndarray | None:
        if not self.missing_values and not pa.types.is_temporal(self.values.type):
            with suppress(pa.ArrowException):
                self.values[:_SAMPLED].cast(pa.float64(), safe=False)  # each failure is slow
                numbers = np.empty(len(self))
                ends = np.cumsum([len(chunk) for chunk in self.values.chunks], dtype=int)
                for chunk, part in zip(self.values.chunks, np.split(numbers, ends), strict=False):
                    part[:] = chunk.cast(pa.float64(), safe=False)  # a chunk stays in the cache
                return numbers
        return None

    @cached_property
    def decimal(self) -> Decimal | None:
        """The decimal mark that the cells show. A cell such as 1,234 shows none."""
        if shown := Cells(self.values[:_SAMPLED])._commoner_decimal():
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
        self, decimal: Decimal | None, others: Callable[[str], Decimal | None]
    ) -> np.ndarray:
        """The values. A cell that leaves the decimal mark in doubt is passed to `others`."""
        is_text = pa.types.is_string(self.values.type) or pa.types.is_large_string(self.values.type)
        decimal = (decimal or self.decimal or self._settled(others)) if is_text else "."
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

    def _settled(self, others: Callable[[str], Decimal | None]) -> Decimal:
        pattern = r"^\s*[-+]?[1-9]\d{0,2}[.,]\d{3}\s*$"
        row = pc.index(pc.match_substring_regex(self.values, pattern), True).as_py()
        if not (decimal := "." if row < 0 else others(self.text(row))):
            fix = "Set dataset.decimal=. or dataset.decimal=, to say which"
            raise Doubt(row, "a fraction or thousands", fix)
        return decimal

    def booleans(self) -> np.ndarray:
        """The values: 1 for true or yes, and 0 for false or no."""
        words = pc.utf8_lower(self.distinct.texts).to_pylist()
        values = np.array([_BOOLEANS.get(word, STRAY) for word in words])
        return np.where(self.gaps(among_words=False), np.nan, values)[self.distinct.rows]

    def day_first(self) -> bool | None:
        """Whether dates such as 01/02/2024 begin with the day, as far as the cells show it."""
        above_12 = r"(?:1[3-9]|[23]\d)"
        days = self.counts @ self.match(rf"{above_12}[-/.]\d\d?[-/.].*|\d\d?\.\d\d?\..*")
        months = self.counts @ self.match(rf"\d\d?[-/.]{above_12}[-/.].*")
        return bool(days > months) if (days or months) and not self._may_begin_with_year() else None

    def _may_begin_with_year(self) -> bool:
        """Whether dates such as 22-03-05 end in what looks more like a day than their start."""
        pattern = rf"^(?P<first>\d\d)[-/.](?P<month>\d\d)[-/.](?P<last>\d\d){_TIME}$"
        found = pc.extract_regex(self.distinct.texts, pattern).drop_null().flatten()
        first, month, last = (np.unique(x.cast(pa.int64())) for x in found)
        return bool(len(last) > len(first) and month.max() <= 12 and last.max() <= 31)

    def _with_centuries(self) -> pa.Array:
        """The distinct cells with years of four digits. pandas would go by today's date."""
        if (doubtful := self.match(rf"(?:{_BEFORE_SHORT_YEAR})(?:[45]\d|6[0-8]){_TIME}")).any():
            fix = "Write the years with four digits"
            raise Doubt(self.first_row(doubtful), "of the last century or of this one", fix)
        texts = self.distinct.texts
        for century, years in _CENTURIES.items():
            pattern = rf"^({_BEFORE_SHORT_YEAR})({years})({_TIME})$"
            texts = pc.replace_substring_regex(texts, pattern, rf"\1{century}\2\3")
        return texts

    def dates(self, day_first: bool | None) -> np.ndarray:
        """The values, in days since 1970. A time with a zone counts as the same moment in UTC."""
        import pandas as pd
        from pandas.tseries.api import guess_datetime_format

        gaps, year_last = self.gaps(among_words=False), self.match(f"(?:{_YEAR_LAST}){_TIME}")
        day_first = self.day_first() if day_first is None else day_first
        if day_first is None and year_last.any():
            orders = "day, month or year" if self._may_begin_with_year() else "day or month"
            fix = "Set dataset.day_first=true or false, or write dates as 2024-12-31"
            raise Doubt(self.first_row(year_last), f"{orders} first", fix)
        # With the month first, since pandas' own `dayfirst` is only a preference.
        swapped = r"\2/\1/" if day_first else r"\1/\2/"
        texts = pc.replace_substring_regex(
            self._with_centuries(), r"^(\d\d?)[-/.](\d\d?)[-/.]", swapped
        )
        texts, values = pd.Series(texts.to_pandas()), np.where(gaps, np.nan, STRAY)
        left = self.match(rf"{DATE}|\d{{8}}") & ~gaps
        left &= ~texts.str.match(r"(?:1[3-9]|[2-9]\d)/\d").to_numpy(bool)  # no such month
        with warnings.catch_warnings(action="ignore"):  # about the formats that it tries
            usual = guess_datetime_format(texts[left].iloc[0]) if left.any() else None
            for form in filter(None, ["ISO8601", usual, "mixed"]):  # the last is the slowest
                moments = pd.to_datetime(texts[left], format=form, errors="coerce", utc=True)
                days = moments.dt.tz_localize(None).to_numpy("M8[ms]") - np.datetime64(0, "ms")
                values[left] = np.nan_to_num(days / np.timedelta64(1, "D"), nan=STRAY)
                left &= values == STRAY
        return values[self.distinct.rows]

    def categories(self, *, na_is_value: bool = False) -> list[str | None]:
        """The category of each distinct cell, or None for a gap."""
        pairs = zip(
            self.distinct.texts.to_pylist(), self.gaps(na_is_value=na_is_value), strict=True
        )
        return [None if is_gap else _category(text) for text, is_gap in pairs]


def _category(text: str) -> str:
    """Alike in any spacing and letter case, single letters apart, and for 007, 7 and 7.0."""
    if whole := re.fullmatch(r"(-?)0*(\d+)(?:[.,]0+)?", text):
        return whole[1] + whole[2]
    text = " ".join(unicodedata.normalize("NFKC", text).split())
    return text.casefold() if len(text) > 1 else text
