"""Inferring a column's kind from its cells."""

import math
import re
from typing import NamedTuple

import numpy as np

from ropeway.pipelines.data.fields.cells import DATE, Cells, number_pattern
from ropeway.pipelines.data.fields.classes import FEW_VALUES
from ropeway.pipelines.data.fields.table import Table

NUMBER = f"{number_pattern('.')}|{number_pattern(',')}"
# An amount with a unit or a currency. Ropeway recognises these, but does not parse them.
WITH_UNIT = r"[-(]?[$€£¥₹]? ?-?\d(?:[\d.,' ]*\d)?(?: ?[%$€£¥₹]| \pL{1,3}| ?[a-z°²³/]{2,4})?\)?"
FRACTION = r"-?\d*[.,]\d*[1-9]\d*"
QUARTER = r"(?i:\d{4}[ -]?Q[1-4]|Q[1-4][-/ ]?\d{4})"
_ID_NAME = re.compile(r"(?i:|id|.*[ _-]id|index|unnamed: 0)|.*[a-z]I[dD]")
_INDIVIDUALS = re.compile(
    r"(patient|subject|participant|person|user|customer|client|student|speaker|animal)"
    r"(?P<suffix>[ _-]?(id|uuid|guid|no\.?|nr|number|code|key))?|(?P<record>mrn)",
    re.IGNORECASE,
)
_FEWEST_INDIVIDUALS = 8
# What people type into a column of numbers: <5, 10-19, 3+ or 12 years.
_NEARLY_A_NUMBER = r"[<>≤≥~≈=]+ ?-?\d.*|\d[\d.,]*(?: ?- ?\d[\d.,]*| ?\pL+\.?|\+)"
_WITH_A_WORD = r"-?\d[\d.,]* \p{Ll}+"
# The sets of words that make a column boolean. They are separate, so that F and N are categories.
_BOOLEANS = ("true|false|t|f", "yes|no|y|n", "true|false|yes|no")
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_WORDS = rf".*(?:\S\s+\S|{_UNSPACED}{{2}}).*"
_SENTENCE = rf"(?:\S+\s+){{3}}.*|.*{_UNSPACED}{{6}}.*"
_SAMPLED_ROWS = 1000
_MANY_TEXTS = 0.05  # distinct ones, as a fraction of the rows
_FEW_REPEATS = 0.02  # as a fraction of a counter's cells
_FEW_STRAYS = 0.05  # as a fraction of a column's cells
_SHORTEST_COUNTER = 10


class Verdict(NamedTuple):
    """What a column is: an input of some kind, or an id, free text, a constant or ignored."""

    kind: str
    why: str = ""  # the reason why the column is not an input


COUNTER = Verdict("id", "it numbers the rows; dataset.number_columns keeps it")
CONSTANT_NUMBER = Verdict("constant", "it has one number")
_ONE_VALUE = Verdict("constant", "it has one value")


def is_named_as_id(table: Table, column: int) -> bool:
    """Returns whether a column's heading is empty or suggests an id or a row number."""
    return bool(table.names and _ID_NAME.fullmatch(table.names[column]))


def infer_kind(table: Table, column: int, *, na_is_value: bool, is_simple: bool = True) -> Verdict:
    """Infers what a column is. A column of numbers or of dates may still have strays.

    If it `is_simple`, a heading alone marks an id.
    """
    cells = table.columns[column]
    if cells.plain_numbers is None:
        present = ~cells.gaps(na_is_value=na_is_value)
        if not present.any():
            return Verdict("constant", "it is empty")
    elif np.isnan(cells.plain_numbers).all():
        return Verdict("constant", "it is empty")
    if not is_simple and names_individuals(table, column):
        return Verdict("id", "it names individuals")
    if is_named_as_id(table, column):
        if is_simple or not table.names[column] or has_many_values(cells):
            return Verdict("id", "its name says so" if table.names[column] else "it has no name")
        return Verdict("category") if len(cells.counts) > 1 else _ONE_VALUE
    if (declared := table.declared.get(column)) == "category":
        return Verdict("category") if len(cells.counts) > 1 else _ONE_VALUE
    if declared:
        return _infer_from_words(cells, ~cells.gaps(na_is_value=na_is_value), na_is_value)
    if cells.plain_numbers is None and not _are_amounts(cells):
        return _infer_from_words(cells, present, na_is_value)
    values = table.numbers(column)
    if np.isfinite(values[0]) and (values == values[0]).all():
        return CONSTANT_NUMBER
    return COUNTER if _counts_rows(values, table.width) else Verdict("number")


def may_be_text(cells: Cells, verdict: Verdict) -> bool:
    """Returns whether a column is free text, or many sentences that each stand a few times."""
    if verdict.kind != "category" or cells.plain_numbers is not None:
        return verdict.kind == "free text"
    return len(cells.counts) > max(FEW_VALUES, _MANY_TEXTS * len(cells)) and are_sentences(cells)


def are_sentences(cells: Cells) -> bool:
    """Returns whether most of a column's first distinct cells have several words."""
    found = Cells(cells.values[:_SAMPLED_ROWS]).match(_SENTENCE)
    return bool(2 * found.sum() > len(found))


def has_many_values(cells: Cells) -> bool:
    """Returns whether a column has more values than it has rows for each."""
    sizes = value_sizes(cells)
    return bool(len(sizes) ** 2 > sizes.sum())


def value_sizes(cells: Cells) -> np.ndarray:
    """Returns the number of rows that have each value, without the gaps."""
    if (numbers := cells.plain_numbers) is not None and not (np.abs(numbers) >= 2**53).any():
        return np.unique(numbers[~np.isnan(numbers)], return_counts=True)[1]  # much quicker
    return cells.counts[~cells.gaps()]


def names_individuals(table: Table, column: int) -> bool:
    """Returns whether a column such as `patient` holds people's codes, and not amounts or kinds."""
    if not (table.names and (heading := _INDIVIDUALS.fullmatch(table.names[column]))):
        return False
    cells = table.columns[column]
    count = len(value_sizes(cells))
    if heading["suffix"] or heading["record"]:
        return count >= _FEWEST_INDIVIDUALS
    return count > FEW_VALUES and not cells.match(FRACTION).any()


def is_full(table: Table, column: int) -> bool:
    """Returns whether a column has a number in every row."""
    return bool(np.isfinite(table.numbers(column)).all())


def has_na_among_words(cells: Cells) -> bool:
    """Returns whether this is a column of words, one of which is NA."""
    return bool(cells.plain_numbers is None and cells.match("NA").any() and not _are_amounts(cells))


def na_is_a_code(cells: Cells) -> bool:
    """Returns whether NA stands among codes like it, such as EU and SA."""
    others = ~cells.gaps()
    are_codes, are_pairs = cells.match(r"[A-Z][A-Z\d]{1,4}"), cells.match("[A-Z]{2}")
    return bool(are_codes[others].all() and 2 * are_pairs[others].sum() > others.sum())


def are_many_and_most(chosen: np.ndarray, among: int) -> bool:
    """Returns whether `chosen` marks more than a few distinct cells, and over 90% of `among`."""
    return bool(chosen.sum() > max(FEW_VALUES, 0.9 * among))


def _are_amounts(cells: Cells) -> bool:
    """Returns whether a column holds numbers. A few strays do not make it categorical."""
    present = ~cells.gaps(among_words=False)
    with_word = cells.match(_WITH_A_WORD)
    amounts = (cells.match(WITH_UNIT) | with_word) & ~cells.match(DATE) & present
    numbers = cells.match(NUMBER) & present
    strays = present & ~numbers
    nearly_numbers = strays & cells.match(_NEARLY_A_NUMBER)
    # More strays are allowed if they are nearly numbers, but 0, 1, 2 and 3+ are categories.
    mostly_numbers = cells.counts @ numbers > cells.counts @ strays
    strays_look_numeric = cells.counts @ nearly_numbers > (cells.counts @ strays) / 2
    are_measured = numbers.sum() > FEW_VALUES or with_word.any()
    return (
        are_many_and_most(amounts | numbers, present.sum())
        or bool(mostly_numbers and strays_look_numeric and are_measured)
        or _nearly_all(cells, numbers, present)
    )


def _nearly_all(cells: Cells, chosen: np.ndarray, present: np.ndarray) -> bool:
    """Returns whether all but a few of the `present` rows have one of the `chosen` cells."""
    count, strays = cells.counts @ (chosen & present), cells.counts @ (present & ~chosen)
    return bool(count > strays and strays <= max(2, _FEW_STRAYS * count))


def _infer_from_words(cells: Cells, present: np.ndarray, na_is_value: bool) -> Verdict:
    """Infers the kind of a column that does not hold numbers."""
    filled, dates = ~cells.gaps(among_words=False), cells.match(DATE)
    has_few_spellings = present.all() and len(present) <= FEW_VALUES
    if has_few_spellings and len({*cells.categories(na_is_value=na_is_value)}) == 1:
        return _ONE_VALUE
    if _nearly_all(cells, dates, filled) or are_many_and_most(dates, filled.sum()):
        return Verdict("date")
    are_booleans = (
        cells.match(rf"(?i:{words}|[01](?:\.0)?)")[present].all() for words in _BOOLEANS
    )
    if any(are_booleans) and not na_is_value:
        return Verdict("boolean")
    count, rows = int(present.sum()), int(cells.counts @ present)
    if (count > FEW_VALUES and 2 * count > rows) or count == rows >= _SHORTEST_COUNTER:
        is_prose = 2 * (cells.match(_WORDS) & ~cells.match(QUARTER) & present).sum() > count
        return Verdict("free text" if is_prose else "id", f"{count:,} of {rows:,} cells differ")
    return Verdict("category")


def _counts_rows(values: np.ndarray, width: int) -> bool:
    """Returns whether the values look like a row counter.

    They do if they are whole numbers that lie too close together to be all different by chance.
    This finds a counter whatever its start and step, even after rows were removed or shuffled, or a
    few were repeated.
    """
    for sample in values[:2000], values:  # most columns have a repeat or a fraction early on
        numbers = sample[~np.isnan(sample)]
        if not (np.abs(numbers) < 2**53).all() or (numbers != np.floor(numbers)).any():
            return False
        steps = np.diff(np.sort(numbers))
        if (repeats := np.count_nonzero(steps == 0)) > _FEW_REPEATS * len(numbers):
            return False
    if len(numbers) < _SHORTEST_COUNTER:
        return False
    possible_values = steps.sum() / np.gcd.reduce(steps.astype(np.int64))
    expected_repeats = len(numbers) ** 2 / (2 * possible_values)
    has_too_few_repeats = expected_repeats > 10 + math.log(width) + 4 * repeats
    return bool((np.diff(numbers) == 1).all() or has_too_few_repeats)
