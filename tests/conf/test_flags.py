"""The command line takes Hydra's flags, on every Python."""

import argparse

import pytest
from hydra._internal.utils import get_args_parser

from ropeway.conf.flags import parse_flags
from tests.support.driving import ropeway


@pytest.fixture
def hydras_parser(monkeypatch):
    """Hydra's own, built without Python 3.14's check of each help text."""
    with monkeypatch.context() as patch:
        patch.setattr(argparse.ArgumentParser, "_check_help", lambda *_: None, raising=False)
        return get_args_parser()


def test_every_help_text_is_a_string_as_python_3_14_requires(monkeypatch):
    texts, add_argument = [], argparse.ArgumentParser.add_argument

    def recording(parser, *names, **options):
        texts.append(options.get("help", ""))
        return add_argument(parser, *names, **options)

    monkeypatch.setattr(argparse.ArgumentParser, "add_argument", recording)
    assert parse_flags(["seed=1", "-m", "train.epochs=2"]).overrides == ["seed=1", "train.epochs=2"]
    assert {type(text) for text in texts} == {str}


def test_each_of_hydras_flags_is_read_as_hydra_reads_it(hydras_parser):
    commands = [["--info"]]
    for action in hydras_parser._actions:
        if action.dest not in ("version", "experimental_rerun"):  # which Ropeway answers itself
            values = [[]] if action.nargs == 0 else [[x] for x in action.choices or ["value"]]
            commands += [[name, *value] for name in action.option_strings for value in values]
    assert len(commands) > 20
    for words in commands:
        expected = vars(hydras_parser.parse_args(["seed=1", *words]))
        assert vars(parse_flags(["seed=1", *words])) == expected | {"version": False}, words


def test_the_command_line_refuses_hydras_own_run_folder():
    for query in "--cfg job --resolve", "pipeline.dry_run=true":
        assert "has no value" in ropeway(f"+vars.a=${{hydra:run.dir}} {query}", code=2).stderr


def test_hydra_help_lists_the_flags():
    assert "--config-dir,-cd : A folder" in ropeway("--hydra-help", fresh=True).stdout
