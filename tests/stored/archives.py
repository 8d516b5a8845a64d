"""Packs a project's folder with placeholders for all that names a machine, and unpacks it."""

import getpass
import io
import json
import re
import socket
import sqlite3
import tarfile
import zipfile
from contextlib import closing
from pathlib import Path

FOLDER, CODE, HOST, USER = "@FOLDER@", "@CODE@", "@HOST@", "@USER@"
STORE, DUMP = "mlflow.db", "mlflow.sql"
# A host's or a user's name, as the value of its key in JSON or in a row of MLflow's tags.
HOST_FIELD = re.compile(rb"""("host": "|'host',')([^"']*)""")
USER_FIELD = re.compile(rb"""("mlflow\.user": "|'mlflow\.user',')([^"']*)""")
_ABSOLUTE_PATH = re.compile(
    rb"(?:(?<![\w.@/<)\]}*-])(?<!runs:)|(?<=://)|(?<=:///))/(?:[\w.-]{2,}/)+[\w.-]{2,}"
    rb"|/(?:home|tmp|root|Users|usr|opt|var|mnt)/|site-packages"
)


def pack(folder, archive, code):
    """Writes `folder` as a tar.xz. `code` is the folder of the Ropeway that has run in it."""

    def anonymous(content):
        content = content.replace(bytes(folder), FOLDER.encode())
        content = content.replace(bytes(code), CODE.encode())
        return HOST_FIELD.sub(rb"\1" + HOST.encode(), content)

    with tarfile.open(archive, "w:xz", preset=9) as tar:
        for file in sorted(folder.rglob("*")):
            if file.is_dir() or _is_left_out(file.relative_to(folder)):
                continue
            content = file.read_bytes()
            if file.name == STORE:
                file, content = file.with_name(DUMP), anonymous(_dump(file))
            elif file.suffix == ".zip":
                content = _with_parts_changed(content, anonymous)
            elif file.name == "receipt.json":
                _require_delivered(file)
            elif _is_text(content):
                content = anonymous(content)
            member = tarfile.TarInfo(str(file.relative_to(folder)))
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))


def unpack(archive, folder, code):
    """Writes the project into `folder`, as if this user had run it there on this host."""
    values = {FOLDER: folder, CODE: code, HOST: socket.gethostname(), USER: getpass.getuser()}
    for name, content in files(archive):
        if _is_text(content):
            for placeholder, value in values.items():
                content = content.replace(placeholder.encode(), str(value).encode())
        file = folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        if file.name == DUMP:
            with closing(sqlite3.connect(file.with_name(STORE))) as database:
                database.executescript(content.decode())
        else:
            file.write_bytes(content)
    for receipt in folder.rglob("receipt.json"):  # its journal's length has changed with the paths
        length = receipt.with_name("journal.jsonl").stat().st_size
        receipt.write_text(json.dumps(json.loads(receipt.read_text()) | {"offset": length}))


def files(archive):
    """Yields the name and the content of each file of a tar.xz."""
    with tarfile.open(archive) as tar:
        for member in tar:
            yield member.name, tar.extractfile(member).read()


def contents(release):
    """Yields the name and the content of each file of a release, with every archive opened."""
    for file in sorted(release.iterdir()):
        if file.suffix != ".xz":
            yield file.name, file.read_bytes()
            continue
        for name, content in files(file):
            if name.endswith(".zip"):
                with zipfile.ZipFile(io.BytesIO(content)) as parts:
                    yield from ((f"{name}/{x}", parts.read(x)) for x in parts.namelist())
            else:
                yield name, content


def traces(content):
    """Returns the absolute paths, host names and user names in a file's content."""
    hosts = [name for _, name in HOST_FIELD.findall(content) if name != HOST.encode()]
    users = [name for _, name in USER_FIELD.findall(content) if name != USER.encode()]
    return [*_ABSOLUTE_PATH.findall(content), *hosts, *users]


def _is_left_out(file):
    # Only people read a run's pictures and printed graphs, which would be most of the size.
    is_picture = file.suffix == ".png" and "artifacts" in file.parts
    return is_picture or any(map(file.match, ("artifacts/graph/*.txt", "*.pyc", ".*.lock")))


def _is_text(content):
    return b"\0" not in content


def _dump(file):
    with closing(sqlite3.connect(file)) as database:
        return "\n".join(database.iterdump()).encode()


def _with_parts_changed(content, change):
    changed = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(changed, "w") as new:
        for part in old.infolist():
            new.writestr(
                part, change(old.read(part)) if _is_text(old.read(part)) else old.read(part)
            )
    return changed.getvalue()


def _require_delivered(receipt: Path):
    length = receipt.with_name("journal.jsonl").stat().st_size
    if json.loads(receipt.read_text())["offset"] != length:
        raise ValueError(f"The store does not hold all of {receipt.parent}. Run `sync` first.")
