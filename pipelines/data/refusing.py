"""The border between the fields, which know nothing of Ropeway, and its errors."""

from collections.abc import Iterator
from contextlib import contextmanager

from ropeway.errors import UserError
from ropeway.pipelines.data.fields.values import Misfit


@contextmanager
def refusing() -> Iterator[None]:
    """Turns a field's error, in a block or a decorated function, into a `UserError`."""
    try:
        yield
    except Misfit as error:
        raise UserError(str(error)) from error.__cause__
