"""Finding a model's columns in a new table, by their names or their positions."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from .values import Misfit


@dataclass(frozen=True)
class Layout:
    """Where the inputs stood in the training file, and how its cells were spelt."""

    names: tuple[str, ...]  # of the inputs' columns, in the fields' order
    positions: tuple[int, ...]
    has_header: bool = True  # without one, a column's name is its position
    width: int = 0  # with the labels and the ids
    label_positions: tuple[int, ...] = ()
    id_columns: tuple[str, ...] = ()
    missing_values: tuple[str, ...] = ()  # spellings of a gap, beyond the usual ones
    has_decimal_commas: bool = False  # if so, the text 1.234 in a request may mean 1234
    left_out: tuple[tuple[str, str], ...] = ()  # each other column, and why it is no input

    @property
    def header(self) -> tuple[str, ...]:
        """The columns' names, if the training file had any."""
        return self.names if self.has_header else ()

    def locate(self, names: Sequence[str], width: int, origin: object) -> list[int]:
        """Returns the index of each of the model's columns among a new table's columns.

        An exact name is preferred to one that differs only in letter case and separators. If there
        are no `names`, the columns are matched by position.
        """
        count, verdict = len(self.names), f"{origin} does not fit the training data."
        exact = {name: index for index, name in enumerate(unique_names(names))}
        if not width or (names and (self.has_header or exact.keys() >= {*self.names})):
            loose = {loose_name(name): index for name, index in exact.items()}
            found = [exact.get(x, loose.get(loose_name(x), -1)) for x in self.names]
            if -1 in found:
                missing = self.names[found.index(-1)]
                raise Misfit(f"{verdict} The column {missing} is missing. Add it.")
            wanted = {*self.names}
            repeated = (name for name, n in Counter(names).items() if n > 1 and name in wanted)
            if any(f"{name}.1" not in wanted for name in repeated) or len({*found}) < count:
                raise Misfit(f"{verdict} Two columns have one name. Rename one.")
            return found
        if found := list(range(count)) if width == count else self.shifted(self.positions, width):
            return found
        raise Misfit(
            f"{verdict} There are {width} columns to match by position, and the model reads "
            f"{count}. Remove any labels and ids."
        )

    def shifted(self, positions: Sequence[int], width: int) -> list[int]:
        """Maps positions in the training file to those in a file with or without its labels.

        The result is empty if `width` fits neither.
        """
        if width == self.width - len(labels := self.label_positions):
            return [position - sum(label < position for label in labels) for position in positions]
        return list(positions) if width == self.width else []


def loose_name(name: str) -> str:
    """Returns a name in lower case and without spaces, `_`, `#` or `-`, for loose matching."""
    return re.sub(r"[\s_#-]+", "", name).casefold()


def unique_names(names: Sequence[str]) -> list[str]:
    """Makes names unique as pandas does: the repeats of `a` become `a.1`, `a.2` and so on."""
    seen, unique = Counter[str](), []
    for name in names:
        unique.append(f"{name}.{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return unique
