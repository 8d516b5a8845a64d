"""The caches, when they are damaged, read-only or full."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from ropeway.errors import UserError
from ropeway.pipelines.data.readers.files.download import Download
from ropeway.pipelines.system import hub
from tests.support.driving import ROOT, TINY, free_port, needs, ropeway, runs

READ_ONLY = "mount --bind cache cache && mount -o remount,bind,ro cache"
FULL = "mount -t tmpfs -o size=16k none cache"
# Uses the caches of programs and of tokens, and prints a result of each.
SCRIPT = """
from pathlib import Path
import jax
from ropeway.devices.runtime import start_jax
from ropeway.errors import UserError
from ropeway.pipelines.data.readers.texts.corpus import tokenize_files
from ropeway.pipelines.data.readers.texts.documents import Reading

start_jax(accelerators=False, cpu_devices=1, threads=1)
try:
    tokens = tokenize_files([Path("a.txt").resolve()], None, Reading(), None).tokens
    print(len(tokens), jax.jit(lambda x: x * 2)(21))
except UserError as error:
    print(error)
"""


def using_caches(mounts="true", **variables):
    """Runs `SCRIPT` after these mounts, which bind root too and which no other process sees."""
    unshare = ["unshare", "--map-root-user", "--mount"]
    needs(sys.platform == "linux" and not subprocess.call([*unshare, "true"]), "unshare")
    Path("cache").mkdir(exist_ok=True)
    command = [*unshare, "sh", "-c", f'{mounts} && exec "$@"', "sh", sys.executable, "-c", SCRIPT]
    variables |= {"ROPEWAY_CACHE": "cache", "PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip(), done.stderr.splitlines()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mounts", "cause"), [(READ_ONLY, "Read-only"), (FULL, "No space")], ids=["read-only", "full"]
)
def test_work_goes_on_with_one_warning_if_the_cache_cannot_be_written(mounts, cause):
    Path("a.txt").write_text("ab" * 10_000)
    result, (warning,) = using_caches(mounts)
    assert (result, cause in warning, "ROPEWAY_CACHE" in warning) == ("20000 42", True, True)


@pytest.mark.slow
def test_a_read_only_cache_serves_what_it_holds():
    Path("a.txt").write_text("ab" * 10_000)
    assert using_caches() == using_caches(READ_ONLY) == ("20000 42", [])


@pytest.mark.slow
def test_one_message_if_the_temporary_folder_is_full_too():
    Path("a.txt").write_text("ab" * 10_000)
    message, errors = using_caches(FULL, TMPDIR=str(Path("cache").resolve()))
    assert ("No space left on device. Set ROPEWAY_CACHE" in message, errors) == (True, [])


@pytest.mark.slow
def test_damaged_programs_are_compiled_again(mlflow):
    command, own = f"{TINY} model=mlp train.steps=2 device.native=false", {"ROPEWAY_CACHE": "cache"}
    ropeway(command, env=own)
    programs = sorted(Path("cache/xla").rglob("program"), key=lambda file: file.stat().st_size)
    whole = programs[0].read_bytes()  # which passes any check of its format
    for file in programs:
        file.write_bytes(whole if file != programs[0] else whole[:40])
    assert ropeway(command, env=own).stderr == ""
    assert len({run.data.tags["weights.sha256"] for run in runs(mlflow)}) == 1
    assert programs[-1].read_bytes() != whole


def test_a_download_blames_the_cache_and_not_the_mirror(monkeypatch):
    Path("a-file").touch()
    monkeypatch.setenv("ROPEWAY_CACHE", "a-file")
    download = Download("set", [f"http://127.0.0.1:{free_port()}/"], {"a.gz": "md5:0"})
    with pytest.raises(UserError, match=r"a-file/datasets/set cannot be written.*ROPEWAY_CACHE"):
        download.fetch()


FILES = {"config.json": b'{"width": 8}', "model.safetensors": b"weights"}
HASHES = {
    "config.json": hashlib.sha1(b"blob 12\0" + FILES["config.json"]).hexdigest(),
    "model.safetensors": hashlib.sha256(FILES["model.safetensors"]).hexdigest(),
}


class Hub(http.server.BaseHTTPRequestHandler):
    """The Hugging Face hub, with one repository."""

    def do_GET(self):
        name, commit = self.path.partition("?")[0].rpartition("/")[2], 40 * "c"
        about = {"id": "some/model", "sha": commit, "siblings": [{"rfilename": x} for x in FILES]}
        tree = [{"type": "file", "path": x, "size": len(FILES[x]), "oid": HASHES[x]} for x in FILES]
        body = FILES.get(name) or json.dumps(tree if "/tree/" in self.path else about).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", HASHES.get(name, ""))
        self.end_headers()
        if self.command == "GET":
            self.server.sent.append(name)
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def own_hub(tmp_path, monkeypatch):
    from huggingface_hub import constants, hf_api

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.sent, url = [], f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", FILES)
def test_a_damaged_file_from_the_hub_is_downloaded_again(name, own_hub, monkeypatch):
    file = hub.download("model.pretrained", "some/model", list(FILES)) / name
    file.write_bytes(FILES[name][::-1])
    for _ in range(2):
        hub.download("model.pretrained", "some/model", list(FILES))
    assert (file.read_bytes(), sum(map(own_hub.sent.count, FILES))) == (FILES[name], 3)

    file.write_bytes(FILES[name][::-1])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=f"{name} is damaged"):
        hub.download("model.pretrained", "some/model", list(FILES))


def test_a_hub_cache_that_cannot_be_written_is_named(own_hub):
    Path("hub").touch()
    with pytest.raises(UserError, match=r"hub cannot be written.*Set HF_HUB_CACHE"):
        hub.download("model.pretrained", "some/model", list(FILES))
