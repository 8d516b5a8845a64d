"""Labels that are numbers: one for each example, a row of them, or any other array."""

from dataclasses import dataclass

from .field import Label
from .values import shapes_text


@dataclass(frozen=True, kw_only=True)
class Amounts(Label):
    """Numbers in their own units."""

    names: tuple[str, ...] = ()
    shape: tuple[int, ...] = ()  # of one example's labels

    @property
    def label_names(self) -> tuple[str, ...]:
        return self.names

    def describe(self) -> str:
        return "one label" if self.shape in ((), (1,)) else f"{shapes_text(self.shape)} labels"
