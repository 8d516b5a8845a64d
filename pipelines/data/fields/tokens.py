"""A language model's labels: at each position, the token that follows."""

from dataclasses import dataclass

from .field import Label

IGNORED = -1  # the label of a position that does not count in the loss


@dataclass(frozen=True, kw_only=True)
class Tokens(Label):
    """A token id for each position. A negative one does not count."""

    vocabulary: int
    markers: tuple[int, ...] = ()  # those of the tokenizer's added tokens that the data holds

    @property
    def choices(self) -> int:
        return self.vocabulary

    def describe(self) -> str:
        return f"a vocabulary of {self.vocabulary:,}"
