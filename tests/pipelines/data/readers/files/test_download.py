import functools
import hashlib
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from ropeway.errors import UserError
from ropeway.pipelines.data.readers.files.download import Download
from tests.support.driving import free_port

CONTENT = bytes(range(40))


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    monkeypatch.setenv("ROPEWAY_CACHE", str(tmp_path / "cache"))
    (tmp_path / "file.gz").write_bytes(CONTENT)
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def download(*mirrors, content=CONTENT):
    return Download("set", mirrors, {"file.gz": f"md5:{hashlib.md5(content).hexdigest()}"}).fetch()


@pytest.mark.parametrize("on_terminal", ["0", "1"])
def test_a_download_tries_each_mirror_shows_progress_and_is_cached(
    mirror, capsys, monkeypatch, on_terminal
):
    monkeypatch.setenv("TTY_COMPATIBLE", on_terminal)
    dead = f"http://127.0.0.1:{free_port()}/"
    assert (download(dead, mirror) / "file.gz").read_bytes() == CONTENT
    assert "file.gz" in capsys.readouterr().out
    assert (download(dead) / "file.gz").read_bytes() == CONTENT


def test_a_wrong_checksum_is_refused_and_not_cached(mirror, tmp_path):
    with pytest.raises(UserError, match="wrong checksum"):
        download(mirror, content=b"other")
    assert not list((tmp_path / "cache").rglob("*.gz"))


def test_offline_the_message_says_which_files_to_put_where(mirror, tmp_path):
    with pytest.raises(UserError, match=f"Put file.gz from .* into {tmp_path}/cache/datasets/set"):
        download(f"http://127.0.0.1:{free_port()}/")
