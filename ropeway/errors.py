"""The ways in which a command ends early. Each prints as one message, with no traceback."""

import difflib
import errno
import signal
from collections.abc import Iterable

DISK_FULL = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


class RopewayError(Exception):
    """The base of the errors that end a command with one message and an exit code."""

    exit_code: int
    is_temporary = False  # whether its cause lies outside the job, so that another try may work

    def within(self, place: str, *hints: str) -> "RopewayError":
        """Returns the same error, saying in which stage or trial it arose."""
        kind = UserError if isinstance(self, UserError) else RunFailed
        return kind(" ".join([f"In the {place}: {self}", *hints]))


class UserError(RopewayError):
    """A mistake in a setting or a file. The message names it, the cause and the fix.

    Your own code may raise it too. The command then prints the message and exits with code 2.

    Example:
        >>> ropeway.run("train.epoch=2", quiet=True)
        Traceback (most recent call last):
        ropeway.errors.UserError: ...train.epoch...Did you mean train.epochs?...
    """

    exit_code = 2


class RunFailed(RopewayError):
    """The error for work that started and could not finish. The command's exit code is 1.

    Example:
        >>> ropeway.run("model=mlp", "optimizer.lr=1e30", quiet=True)
        Traceback (most recent call last):
        ropeway.errors.RunFailed: The loss became ...
    """

    exit_code = 1


class CutOff(RunFailed):
    """The error for work that the machine ended: its process died, or the disk was full."""

    is_temporary = True


class Diverged(RunFailed):
    """The error for a run whose loss became NaN or infinite, with the step at which it did."""

    def __init__(self, message: str, step: int) -> None:
        super().__init__(message, step)
        self.step = step

    def __str__(self) -> str:
        return self.args[0]


class Interrupted(KeyboardInterrupt):
    """The exception for a signal that asks the process to stop, such as Ctrl-C or SIGTERM."""

    is_temporary = True

    def __init__(self, signal_number: int, detail: str = "") -> None:
        super().__init__(signal_number, detail)
        self.signal_number, self.detail = signal_number, detail
        self.exit_code = 128 + signal_number

    def __str__(self) -> str:
        return f"Stopped by {signal.Signals(self.signal_number).name}. {self.detail}".strip()


def suggest(word: str, known: Iterable[str]) -> str:
    """Returns a sentence that offers the nearest of `known`, or all of them if none is near."""
    names = sorted(known)
    if nearest := difflib.get_close_matches(word.lower(), names, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(names)}."


def shape_text(shape: Iterable[object]) -> str:
    """Returns a shape as messages write it, such as 28×28×1."""
    return "×".join(map(str, shape))


def missing_extra(what: str, extra: str) -> UserError:
    """Returns the error that tells the user to install the optional extra that `what` needs."""
    return UserError(
        f"{what} needs a package that is not installed. "
        f"Run `pip install -e '.[{extra}]'` in Ropeway's folder."
    )
