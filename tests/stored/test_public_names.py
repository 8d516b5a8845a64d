"""Every name and config key that the last release shows still works, or has an upgrade step."""

import inspect
import itertools
import json
import pkgutil
import shlex
from collections import defaultdict

import pytest

from tests.stored.public_names import attributes, parameters, resolve
from tests.stored.released import SECOND
from tests.support.driving import ROOT, ropeway

REMOVED = {
    "dataset=csv",
    "legacy",
    "directions",
    "pipeline.stages.all.overrides.model.lr_scale.body",
}
# Arguments that were for Ropeway's own readers, and that the manual never showed.
INTERNAL = {
    "ropeway.Source": {"fit", "columns", "palette", "table", "left_out", "levels", "tokenizer"},
    "ropeway.Examples": {"known_digests"},
}
OFFERED = {"trained_levels", "trained_table", "trained_tokenizer"}  # which no setting could give


@pytest.fixture
def release():
    return SECOND


def test_the_changelog_has_a_step_for_each_name_that_was_removed():
    steps = (ROOT / "CHANGELOG.md").read_text()
    assert [name for name in REMOVED if f"{name}`" not in steps] == []


def is_importable(name):
    try:
        resolve(name)
    except (ImportError, AttributeError):
        return False
    return True


def lost_parameters(function, names):
    found = parameters(function)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in found)
    by_name = {each.name for each in found if each.kind is not each.POSITIONAL_ONLY}
    return [] if takes_any else [name for name in names if name not in by_name]


def overrides(settings):
    """Returns command-line words that set each key to its value."""
    return [f"{key}={json.dumps(value)}" for key, value in settings.items() if key not in REMOVED]


def test_every_name_imports_from_its_old_path(release):
    assert [name for name in release.public["names"] if not is_importable(name)] == []


def test_the_objects_that_users_hold_keep_their_attributes(release):
    lost = []
    for name, old in release.public["attributes"].items():
        kind = resolve(name)
        present = attributes(kind) | set(dir(kind))
        lost += [
            f"{name}.{attribute}"
            for attribute in {*old} - present - REMOVED - INTERNAL.get(name, set())
        ]
    assert lost == []


def test_calls_that_were_valid_still_are(release):
    broken = {}
    for name, old in release.public["signatures"].items():
        owner, _, method = name.partition(":")
        function = getattr(resolve(owner), method, None) if method else resolve(owner)
        if function is None:
            broken[name] = "is gone"
            continue
        if internal := INTERNAL.get(name):  # those that follow one could be given only by name
            shown = old["positional"][: min(map(old["positional"].index, internal))]
            old = old | {"positional": shown, "keyword": {*old["positional"]} - internal}
        now = parameters(function)
        positional = [each.name for each in now if each.kind is each.POSITIONAL_OR_KEYWORD]
        variadic = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
        required = {x.name for x in now if x.default is x.empty and x.kind not in variadic}
        if lost := lost_parameters(function, {*old["positional"], *old["keyword"]} - REMOVED):
            broken[name] = f"no longer takes {lost}"
        elif positional[: len(old["positional"])] != old["positional"]:
            broken[name] = f"took {old['positional']} in that order, and takes {positional}"
        elif added := required - {*old["required"]}:
            broken[name] = f"now requires {sorted(added)}"
    assert broken == {}


def test_every_target_resolves_and_takes_its_old_settings(release):
    targets = release.public["targets"].items()
    lost = {
        name: lost_parameters(pkgutil.resolve_name(name), {*x} - REMOVED - OFFERED)
        for name, x in targets
    }
    assert {name: settings for name, settings in lost.items() if settings} == {}


@pytest.mark.slow
def test_every_option_and_config_key_is_still_accepted(release):
    by_group = defaultdict(list)
    for choice, settings in release.public["options"].items():
        if choice not in REMOVED:
            by_group[choice.partition("=")[0]].append([choice, *overrides(settings)])
    experiments = by_group.pop("experiment")  # which choose the other groups' options themselves
    # One command tries an option of each group.
    rounds = itertools.zip_longest(*by_group.values(), fillvalue=[])
    commands = [overrides(release.public["shared_settings"]), *experiments]
    for words in [*commands, *(itertools.chain(*options) for options in rounds)]:
        ropeway(shlex.join(["--cfg", "job", *words]))


@pytest.mark.slow
def test_a_key_that_does_not_exist_would_be_noticed():
    assert "train.no_such_key" in ropeway("--cfg job train.no_such_key=1", code=2).stderr
