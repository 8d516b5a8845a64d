"""A real browser, for MLflow's pages."""

import re
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.support.driving import needs

# Only this machine can be reached, also under the name that the manual gives to a team's server.
HOSTS = "MAP store.example 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@contextmanager
def new_page(**options):
    needs(chromium := shutil.which("chromium"), "Debian's chromium")
    with sync_playwright() as playwright:
        offline = ["--disable-quic", f"--host-resolver-rules={HOSTS}"]
        browser = playwright.chromium.launch(executable_path=chromium, args=offline)
        yield browser.new_page(viewport={"width": 1700, "height": 1250}, **options)


def link_in(output):
    """The first link to MLflow's UI that a command printed, without its server."""
    return re.search(r"/#/\S+", output)[0]
