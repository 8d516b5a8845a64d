"""The fixtures are small, and say nothing of the machine that made them."""

import tarfile

import pytest

from tests.stored import archives
from tests.stored.released import RELEASES


def test_there_is_a_release_to_test():
    assert RELEASES


def test_fixtures_hold_no_absolute_path_host_or_user(release):
    found = {name: archives.traces(content) for name, content in archives.contents(release.folder)}
    for inside in "mlflow.sql", "journal.jsonl", ".stablehlo", ".onnx", ".zip/commit_success.txt":
        assert any(name.endswith(inside) for name in found)
    assert {name: traces for name, traces in found.items() if traces} == {}
    with tarfile.open(release.folder / "projects.tar.xz") as tar:
        assert {(member.uname, member.gname) for member in tar} == {("", "")}


@pytest.mark.parametrize(
    "content",
    [
        b"dir: /data/ada/outputs",
        b"sqlite:////scratch/ada/mlflow.db",
        b"'file:///scratch/ada'",
        b"\0mlp.py/home/ada/network.py",
        b'{"host": "laptop"}',
        b"VALUES('host','laptop','4ffd')",
        b'{"mlflow.user": "ada"}',
        b"VALUES('mlflow.user','ada','4ffd')",
    ],
)
def test_a_path_a_host_or_a_user_is_noticed(content):
    assert archives.traces(content)


def test_fixtures_are_small(release):
    assert sum(file.stat().st_size for file in release.folder.iterdir()) < 700_000
