"""Runs each test of this folder once for each release in `releases/`."""

import functools

import pytest

from tests.stored.released import RELEASES


@pytest.fixture(scope="module", params=RELEASES, ids=str)
def release(request):
    """One release's fixtures."""
    return request.param


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    """Returns a release's working folder by its name. The tests of a module share it."""
    return functools.cache(
        lambda release, name: release.unpack(tmp_path_factory.mktemp(name), name)
    )


@pytest.fixture
def project(release, unpacked):
    """The working folder with the release's experiments."""
    return unpacked(release, "project")
