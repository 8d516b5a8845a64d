"""Starting a project from a few small files."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from ropeway.conf.composer import Composer
from ropeway.errors import UserError
from ropeway.pipelines.reports import terminal

_STARTER = Path(__file__).parent / "starter"
_RENAMED = {"gitignore.txt": ".gitignore"}  # a package cannot ship a hidden file


def main(_composer: Composer, overrides: Sequence[str], folder: Path) -> None:
    """Runs `init`: copies the starter project into a folder, and keeps any file that is there."""
    if overrides:
        raise UserError(
            f"init takes no settings. Remove {overrides[0]}, or choose a folder without `=`."
        )
    folder = folder.expanduser()
    for source in sorted(x for x in _STARTER.rglob("*.*") if "__pycache__" not in x.parts):
        name = source.relative_to(_STARTER).with_name(_RENAMED.get(source.name, source.name))
        terminal.show_facts(_copied(source, folder / name))
    terminal.say()
    if folder.resolve() != Path.cwd():
        terminal.say(f"Go there with: cd {shlex.quote(str(folder))}")
    terminal.say("Train it with: ropeway experiment=first")


def _copied(source: Path, file: Path) -> dict[str, str]:
    """Copies a file unless it exists, and returns a label and a line that say what happened."""
    if file.exists() or file.is_symlink():
        ignored = ", ".join(source.read_text().split())
        advice = f"; have it ignore {ignored}" if file.name == ".gitignore" else ""
        return {"Kept": f"{file}, which was there already{advice}"}
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("xb") as new:
            new.write(source.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error.strerror}. Choose another folder.") from error
    return {"Wrote": str(file)}
