"""The manual's commands work, and its links lead somewhere."""

import re
import runpy
import shlex

import pytest

from ropeway.conf.overrides import first_point, with_text_quoted
from tests.driving import ROOT, composer, ropeway

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def commands(page, language):
    blocks = re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)
    return [line for block in blocks for line in re.findall(r"run\.py ([^#\n]*)", block)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if commands(p, "sh")], ids=lambda page: page.name
)
def test_commands_run(page, mlflow):
    for arguments in commands(page, "sh"):
        output = ropeway(arguments)
        assert output.stdout
        assert all(line.startswith("Warning: ") for line in output.stderr.splitlines())


@each_page
def test_the_other_commands_compose(page):
    for arguments in commands(page, "bash"):
        words = shlex.split(arguments)
        if "=" in words[0] or words[0] == "-m":
            overrides = [with_text_quoted(w, sweeping=False) for w in words if "=" in w]
            assert composer().job(first_point(overrides))


@each_page
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_reference_is_up_to_date():
    lines = runpy.run_path(str(ROOT / "docs/make_reference.py"))["lines"]
    assert "\n".join(lines()).strip() == (ROOT / "docs/reference.md").read_text().strip()
