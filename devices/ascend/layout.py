"""Planning which ranks this process starts on which cards, from `parallel` and the environment."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ropeway.devices.hosts.finding import Place
from ropeway.devices.hosts.rank_table import RankTable, read_rank_table
from ropeway.devices.replicas import CPU_REPLICAS
from ropeway.devices.target import TooFewDevices
from ropeway.errors import UserError


@dataclass(frozen=True)
class RankLayout:
    """The ranks of a job that this process starts, and the card of each."""

    size: int  # ranks in the whole job
    cards: dict[int, int]  # for each of this process's ranks, its index among the visible cards
    rank_table: Path | None  # the rank table, if it describes exactly this job

    @property
    def is_partial(self) -> bool:
        """Whether other processes start the other ranks."""
        return len(self.cards) < self.size

    @property
    def hides_other_cards(self) -> bool:
        """Whether the ranks are shown only their own cards.

        Without a rank table, some versions of MindSpore put a host's nth rank on its nth visible
        card, whichever card the rank was given. Hiding the other cards makes that the right one.
        """
        return self.rank_table is None and len(self.cards) > 1

    def own_card(self, rank: int) -> int:
        """Returns the number by which a rank's process knows its card."""
        card = self.cards.get(rank, 0)
        return sorted({card, *self.cards.values()}).index(card) if self.hides_other_cards else card


def visible_cards() -> list[int] | None:
    """Returns the cards that ASCEND_RT_VISIBLE_DEVICES names, if it is set."""
    if not (text := os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "").strip()):
        return None
    cards = [int(word) for word in text.split(",") if word.strip().isdecimal()]
    if len(cards) <= text.count(",") or cards != sorted(set(cards)):
        raise UserError(
            f"ASCEND_RT_VISIBLE_DEVICES={text} is not what CANN takes. "
            "List the cards' numbers in rising order, such as 4,5,6,7."
        )
    return cards


def first_card(physical: Sequence[int], place: Place) -> int:
    """Returns one of this job's own cards, on which to ask for the chip's name."""
    has_launcher = any(os.environ.get(name) for name in ("RANK_TABLE_FILE", "RANK_ID"))
    if has_launcher or place.count > 1:
        return next(iter(plan_layout(None, physical, place).cards.values()))
    return _checked(RankLayout(1, {0: given_card() or 0}, None), len(physical)).cards[0]


def given_card() -> int | None:
    """Returns the card that the launcher gave this process, if any."""
    card = _number("ASCEND_DEVICE_ID")
    return _number("DEVICE_ID") if card is None else card


def plan_layout(
    replicas: int | None,
    physical: Sequence[int] | None,
    place: Place = Place(),  # noqa: B008
) -> RankLayout:
    """Decides which ranks this process starts, and on which cards.

    `physical` has the server's own number of each visible card, and is None on a CPU. A rank table
    names cards by those numbers. DEVICE_ID and the driver count the visible ones from 0.
    """
    visible = None if physical is None else len(physical)
    file = Path(name).resolve() if (name := os.environ.get("RANK_TABLE_FILE")) else None
    table = read_rank_table(file) if file else None
    rank, size, card = _number("RANK_ID"), _number("RANK_SIZE"), given_card()
    if table and size not in (None, 1, len(table.cards)):
        raise UserError(
            f"RANK_SIZE={size}, but RANK_TABLE_FILE has {len(table.cards)} ranks. Make them agree."
        )
    size = size or (len(table.cards) if table else None)

    if place.count > 1:
        return _checked(_layout_on_this_host(replicas, physical, place, table, file), visible)
    if rank is not None and size is not None and size > 1:
        if rank >= size:
            raise UserError(f"RANK_ID={rank} is not below RANK_SIZE={size}. Count ranks from 0.")
        if replicas not in (None, size):
            raise UserError(
                f"A launcher started {size} ranks (RANK_SIZE), but parallel.devices={replicas}. "
                "Use parallel=data, and leave parallel.devices unset."
            )
        if table:  # HCCL accepts no other card
            card = _visible_index(table.cards[rank], physical)
        elif card is None:
            card = rank % (visible or size)
        return _checked(RankLayout(size, {rank: card}, file), visible)

    if table and table.server_count > 1:
        raise UserError(
            "RANK_TABLE_FILE has several servers. Use parallel=data, on every one of them."
        )
    if card is not None and (replicas or size or 1) == 1:
        cards, card_source = [card], "DEVICE_ID"
    elif table:
        cards, card_source = (
            [_visible_index(x, physical) for x in table.cards[:replicas]],
            "RANK_TABLE_FILE",
        )
    elif card is not None:
        cards, card_source = [card], "DEVICE_ID"
    elif visible is not None:
        cards, card_source = list(range(visible)), "the driver"
    else:
        cards, card_source = list(range(replicas or size or CPU_REPLICAS)), ""
    count = replicas or size or len(cards)
    if count > len(cards):
        raise TooFewDevices(
            f"parallel.devices={count}, but {card_source} gives this job {len(cards)}. "
            "Ask for fewer, or give the job more cards."
        )
    whole_table = file if table and count == len(table.cards) else None
    cards = cards[:count] if whole_table else sorted(cards[:count])
    return _checked(RankLayout(count, dict(enumerate(cards)), whole_table), visible)


def _layout_on_this_host(
    replicas: int | None,
    physical: Sequence[int] | None,
    place: Place,
    table: RankTable | None,
    file: Path | None,
) -> RankLayout:
    if table is None:
        default_count = (len(physical or ()) or CPU_REPLICAS) if place.local_index is None else 1
        own = replicas // place.count if replicas else default_count
        first_rank, first_card = own * place.index, own * (place.local_index or 0)
        return RankLayout(
            own * place.count, {first_rank + n: first_card + n for n in range(own)}, None
        )
    size = len(table.cards)
    if table.server_count != place.count or replicas not in (None, size):
        raise UserError(
            f"RANK_TABLE_FILE has {size} ranks on {table.server_count} servers. "
            "Make parallel.devices and parallel.hosts agree with it, or leave them unset."
        )
    own_ranks = table.servers[place.index].device
    cards = dict(sorted((x.rank_id, _visible_index(x.device_id, physical)) for x in own_ranks))
    if max(cards) - min(cards) >= len(cards):
        raise UserError("RANK_TABLE_FILE must give each server consecutive ranks. Renumber them.")
    return RankLayout(size, cards, file)


def _visible_index(card: int, physical: Sequence[int] | None) -> int:
    """Returns the index of a rank table's card among the visible cards."""
    if physical is None:
        return card
    if card not in physical:
        raise UserError(
            f"RANK_TABLE_FILE names card {card}, but this job sees cards "
            f"{', '.join(map(str, physical))}. Make it agree with ASCEND_RT_VISIBLE_DEVICES."
        )
    return physical.index(card)


def _checked(layout: RankLayout, visible: int | None) -> RankLayout:
    if visible is not None and (card := max(layout.cards.values())) >= visible:
        raise UserError(
            f"The job names card {card}, but sees cards 0 to {visible - 1}. "
            "Cards are counted within ASCEND_RT_VISIBLE_DEVICES."
        )
    return layout


def _number(variable: str) -> int | None:
    if not (text := os.environ.get(variable, "").strip()):
        return None
    if not text.isdecimal():
        raise UserError(f"{variable}={text} is not a whole number. Correct it in the job script.")
    return int(text)
