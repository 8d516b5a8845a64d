"""Telling the user's own code from libraries, to show where in it an error arose."""

import sysconfig
import traceback
from pathlib import Path

_PACKAGE = Path(__file__).parent
# In a checkout, the source folders lie beside the package, which links to them.
_OWN_FOLDERS = (_PACKAGE, *(folder.resolve() for folder in _PACKAGE.iterdir()))
_STANDARD_LIBRARY = f"{sysconfig.get_path('stdlib')}/"
_ENTRY_POINTS = ("bin/ropeway", str(_PACKAGE.parent / "run.py"))


def is_installed(file: str) -> bool:
    """Returns whether a file is Python's own, or an installed package's."""
    in_packages = {"site-packages", "dist-packages"} & {*file.split("/")}
    return bool(in_packages) or file.startswith(_STANDARD_LIBRARY)


def is_ours(file: str) -> bool:
    """Returns whether a file is Ropeway's."""
    path = Path(file).absolute()
    return str(path).endswith(_ENTRY_POINTS) or any(map(path.is_relative_to, _OWN_FOLDERS))


def is_users_file(file: str) -> bool:
    """Returns whether a frame's file is neither installed nor Ropeway's."""
    return Path(file).is_file() and not (is_ours(file) or is_installed(file))


def users_frames(error: BaseException) -> str:
    """Returns the frames of a traceback that lie in the user's files, as Python prints them."""
    frames = [x for x in traceback.extract_tb(error.__traceback__) if is_users_file(x.filename)]
    return "".join(traceback.format_list(frames)).rstrip()


def in_users_code(error: BaseException) -> str:
    """Returns an error with only the user's frames, or nothing if it passed through none."""
    is_unparsed = isinstance(error, SyntaxError) and is_users_file(error.filename or "")
    if not ((frames := users_frames(error)) or is_unparsed):
        return ""
    lines = traceback.format_exception_only(error)  # with JAX's note on the frames that it hides
    message = "".join(x for x in lines if "JAX_TRACEBACK_FILTERING" not in x and x.strip("-\n"))
    return "\n".join(filter(None, ["Your code raised an error:", frames, message.rstrip()]))
