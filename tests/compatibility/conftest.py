"""Runs each test of this folder once for each release in `releases/`."""

import pytest

from tests.compatibility.released import RELEASES


@pytest.fixture(scope="module", params=RELEASES, ids=lambda release: release.folder.name)
def release(request):
    """One release's fixtures."""
    return request.param


@pytest.fixture(scope="module")
def project(release, tmp_path_factory):
    """The release's working folder, which the tests of a module share."""
    return release.unpack(tmp_path_factory.mktemp("released"))
