"""Which ranks this process starts, on which cards: from `parallel` and the job's environment."""

import os
from dataclasses import dataclass
from pathlib import Path

from ropeway.devices.hosts.finding import Place
from ropeway.devices.hosts.rank_table import RankTable, read_rank_table
from ropeway.devices.replicas import CPU_REPLICAS
from ropeway.errors import UserError


@dataclass(frozen=True)
class RankLayout:
    """The ranks of a job that this process starts, and the card of each."""

    size: int  # ranks in the whole job
    cards: dict[int, int]  # the ranks that this process starts, and the card of each
    rank_table: Path | None  # if it describes just this job

    @property
    def is_partial(self) -> bool:
        """Whether other processes start the other ranks."""
        return len(self.cards) < self.size


def given_card() -> int | None:
    """Returns the card that the launcher gave this process, if any."""
    card = _number("ASCEND_DEVICE_ID")
    return _number("DEVICE_ID") if card is None else card


def plan_layout(
    replicas: int | None,
    visible_cards: int | None,
    place: Place = Place(),  # noqa: B008
) -> RankLayout:
    """Decides which ranks this process starts, and on which cards.

    `visible_cards` is None on a CPU. The driver numbers the visible cards from 0.
    """
    file = Path(name).resolve() if (name := os.environ.get("RANK_TABLE_FILE")) else None
    table = read_rank_table(file) if file else None
    rank, size, card = _number("RANK_ID"), _number("RANK_SIZE"), given_card()
    if table and size not in (None, 1, len(table.cards)):
        raise UserError(
            f"RANK_SIZE={size}, but RANK_TABLE_FILE has {len(table.cards)} ranks. Make them agree."
        )
    size = size or (len(table.cards) if table else None)

    if place.count > 1:
        return _checked(_of_one_host(replicas, visible_cards, place, table, file), visible_cards)
    if rank is not None and size is not None and size > 1:
        if rank >= size:
            raise UserError(f"RANK_ID={rank} is not below RANK_SIZE={size}. Count ranks from 0.")
        if replicas not in (None, size):
            raise UserError(
                f"A launcher started {size} ranks (RANK_SIZE), but parallel.devices={replicas}. "
                "Use parallel=data, and leave parallel.devices unset."
            )
        if card is None:
            card = table.cards[rank] if table else rank % (visible_cards or size)
        return _checked(RankLayout(size, {rank: card}, file), visible_cards)

    if table and table.server_count > 1:
        raise UserError(
            "RANK_TABLE_FILE has several servers. Use parallel=data, on every one of them."
        )
    if card is not None and (replicas or size or 1) == 1:
        cards, giver = [card], "DEVICE_ID"
    elif table:
        cards, giver = table.cards, "RANK_TABLE_FILE"
    elif card is not None:
        cards, giver = [card], "DEVICE_ID"
    elif visible_cards is not None:
        cards, giver = list(range(visible_cards)), "the driver"
    else:
        cards, giver = list(range(replicas or size or CPU_REPLICAS)), ""
    count = replicas or size or len(cards)
    if count > len(cards):
        raise UserError(
            f"parallel.devices={count}, but {giver} gives this job {len(cards)}. "
            "Ask for fewer, or give the job more cards."
        )
    whole_table = file if table and count == len(table.cards) else None
    return _checked(RankLayout(count, dict(enumerate(cards[:count])), whole_table), visible_cards)


def _of_one_host(
    replicas: int | None,
    visible_cards: int | None,
    place: Place,
    table: RankTable | None,
    file: Path | None,
) -> RankLayout:
    if table is None:
        unasked = (visible_cards or CPU_REPLICAS) if place.local_index is None else 1
        own = replicas // place.count if replicas else unasked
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
    cards = dict(sorted((x.rank_id, x.device_id) for x in table.servers[place.index].device))
    if max(cards) - min(cards) >= len(cards):
        raise UserError("RANK_TABLE_FILE must give each server consecutive ranks. Renumber them.")
    return RankLayout(size, cards, file)


def _checked(layout: RankLayout, visible_cards: int | None) -> RankLayout:
    if visible_cards is not None and (card := max(layout.cards.values())) >= visible_cards:
        raise UserError(
            f"The job names card {card}, but sees cards 0 to {visible_cards - 1}. "
            "Cards are counted within ASCEND_RT_VISIBLE_DEVICES."
        )
    return layout


def _number(variable: str) -> int | None:
    if not (text := os.environ.get(variable, "").strip()):
        return None
    if not text.isdecimal():
        raise UserError(f"{variable}={text} is not a whole number. Correct it in the job script.")
    return int(text)
