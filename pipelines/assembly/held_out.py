"""Keeps what given weights have trained on out of the splits that will score them."""

from dataclasses import dataclass, field, replace

from ropeway.errors import UserError
from ropeway.pipelines.data.seen import Seen
from ropeway.pipelines.data.splits import Dataset


@dataclass(frozen=True)
class HeldOut:
    """What had to be done to a dataset's splits, and why any cannot give an honest score."""

    note: str = ""
    objections: dict[str, str] = field(default_factory=dict)  # by split

    def merged(self, other: "HeldOut") -> "HeldOut":
        """Returns what was done for this and for other weights."""
        note = "; ".join(filter(None, [self.note, other.note]))
        return HeldOut(note, other.objections | self.objections)

    def require_unseen(self, *splits: str) -> None:
        """Refuses to score these splits if the weights may have trained on their examples."""
        for split in filter(self.objections.__contains__, splits):
            raise UserError(self.objections[split])


def held_out(
    data: Dataset,
    as_trained: Dataset,
    seen: Seen,
    origin: str,
    trains_on: bool,
    *,
    is_alone: bool = True,
) -> tuple[Dataset, HeldOut]:
    """Returns the data with honest splits for some weights. Splits that the user gave stay.

    Args:
        data: The data, with freshly cut splits.
        as_trained: The same files, read as the weights' own training data was.
        seen: What the weights have seen.
        origin: Their run, for messages.
        trains_on: Whether the weights will be trained further.
        is_alone: Whether no other weights' examples must stay out of these splits too.
    """
    cut = [x for x in ("val", "test") if data.splits[x] and x not in data.source.parts]
    if not cut or seen.is_of(as_trained):
        return data, HeldOut()
    if not seen.keys:
        return data, HeldOut(objections=dict.fromkeys(cut, unknown_examples(origin)))
    # Moving examples back would make all folds alike, or train on what follows the test's times.
    restores = is_alone and not (trains_on and (data.folded or data.source.train.times is not None))
    as_trained = as_trained if len(as_trained.source.train) == len(data.source.train) else data
    honest = seen.held_out(data, as_trained, restores=restores)
    objections = {
        name: f"{origin} has trained on every example that the {name} split could hold. Give new "
        f"data or files for the splits, or set dataset.{name}_fraction=0. If such examples only "
        "look alike, add tracking.trust=data."
        for name in cut
        if not honest.splits[name]
    }
    for name in cut:
        held = replace(as_trained.splits[name], rows=honest.splits[name].rows)
        if seen.may_hide(as_trained.source, held):
            objections[name] = unknown_examples(origin)
    if honest is data:
        return data, HeldOut(objections=objections)
    done = "keep their splits" if restores else "are not held out"
    kind = "saw" if restores else "trained on"
    return honest, HeldOut(f"the examples that {origin} {kind} {done}", objections)


def unknown_examples(origin: str) -> str:
    """Returns the question to ask about a run that has no record of its examples."""
    return (
        f"{origin} has no record of the examples that it, or a run that it started from, trained "
        "on. This is not its data with its splits, so it might be scored on them. If this data "
        "holds none of them, add tracking.trust=data. Otherwise use its own data, or give files "
        "for the splits."
    )
