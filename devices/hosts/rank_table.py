"""The rank table that Ascend job scripts pass in RANK_TABLE_FILE."""

from pathlib import Path
from typing import Annotated, Literal

from annotated_types import MinLen
from pydantic import BaseModel, IPvAnyAddress, ValidationError

from ropeway.errors import UserError
from ropeway.ranges import Natural


class Card(BaseModel):
    """One NPU in a rank table, with the rank that uses it."""

    device_id: Natural
    device_ip: IPvAnyAddress | Literal[""] = ""  # optional for a single server
    rank_id: Natural


class Server(BaseModel):
    """One machine in a rank table, with its cards."""

    server_id: str
    device: Annotated[list[Card], MinLen(1)]


class RankTable(BaseModel):
    """The content of an Ascend rank table: which rank runs on which card of which server."""

    version: str
    status: Literal["completed"]
    server_count: Natural
    server_list: list[Server]

    @property
    def servers(self) -> list[Server]:
        """The servers, in the order of their ranks."""
        return sorted(self.server_list, key=lambda server: min(x.rank_id for x in server.device))

    @property
    def cards(self) -> list[int]:
        """Each rank's card number on its server, in the order of the ranks."""
        cards = (card for server in self.server_list for card in server.device)
        return [card.device_id for card in sorted(cards, key=lambda card: card.rank_id)]


def read_rank_table(file: Path) -> RankTable:
    """Reads and checks a rank table. A mistake raises a `UserError` that names the field."""

    def malformed(field: str, cause: str) -> UserError:
        return UserError(
            f"RANK_TABLE_FILE={file}: {field} {cause}. Correct it, or generate it anew."
        )

    try:
        table = RankTable.model_validate_json(file.read_text("utf-8-sig", errors="replace"))
    except OSError as error:
        raise malformed("the file", f"cannot be read ({error.strerror})") from error
    except ValidationError as error:
        problem = error.errors()[0]
        field = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in problem["loc"][:5])
        cause = "is missing" if problem["type"] == "missing" else f"is wrong ({problem['msg']})"
        raise malformed(field.lstrip(".") or "the file", cause) from error
    if table.server_count != len(table.server_list):
        raise malformed("server_count", f"is not the {len(table.server_list)} of server_list")
    ranks = sorted(card.rank_id for server in table.server_list for card in server.device)
    if not ranks or ranks != list(range(len(ranks))):
        raise malformed("rank_id", f"must count from 0, each number once, and has {ranks}")
    for index, server in enumerate(table.server_list):
        if len({card.device_id for card in server.device}) != len(server.device):
            raise malformed(f"server_list[{index}].device_id", "names a card twice")
    return table
