"""Showing one run: its changed settings, its results, and how to repeat it."""

import datetime
import json
import shlex
from collections import defaultdict
from collections.abc import Sequence

from ropeway.conf.composer import Composer
from ropeway.conf.differences import differences
from ropeway.conf.overrides import as_typed, key_of
from ropeway.conf.tags import NOTE_TAG
from ropeway.devices.memory import bytes_text
from ropeway.errors import UserError
from ropeway.pipelines.cli.runs import device_of, tags_of
from ropeway.pipelines.launch.running import store_command
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import BEST_TAG, CONFIG_FILE, StoredRun

_FILES_NAMED = 6


def main(composer: Composer, overrides: Sequence[str], run: str) -> None:
    """Runs `show`: prints a run's own settings, its scores, its artifacts and its command."""
    store = Store(composer.tracking(overrides))
    stored = store.find(run)
    started = datetime.datetime.fromtimestamp(stored.started).strftime("%Y-%m-%d %H:%M")
    facts = {
        "Run": f"{stored.name} ({stored.id})",
        "Status": f"{stored.status}, started {started}",
        "Error": stored.tags.get("error", ""),
        "Device": device_of(stored),
        "Tags": tags_of(stored),
        "Note": stored.tags.get(NOTE_TAG, ""),
        "Best": stored.tags.get(BEST_TAG, ""),
    }
    terminal.show_facts({label: text for label, text in facts.items() if text})
    with store.artifacts(stored, "the artifacts") as artifacts:
        sizes = dict(artifacts.sizes())
    typed = shlex.split(stored.tags.get("overrides", ""))
    more: list[str] = []
    if CONFIG_FILE in sizes:
        typed, more = _show_settings(composer, store, stored, typed)
    _show_scores(stored)
    _show_artifacts(sizes)
    folder = ["--config-dir", composer.extra_folder] if composer.extra_folder else []
    _show_commands(store, stored, typed, [*more, *folder])


def _show_settings(
    composer: Composer, store: Store, run: StoredRun, typed: list[str]
) -> tuple[list[str], list[str]]:
    """Prints the settings that differ from the defaults.

    Returns those `typed` overrides that still compose, and the others that it then takes to give
    the stored settings with the current config files.
    """
    config, choices = store.config(run), {x: run.choice(x) for x in composer.groups}
    chosen = {group: option for group, option in choices.items() if option}
    if "stage.name" in run.tags:  # a stage's pipeline is not an option of the `pipeline` group
        del config["pipeline"]
        chosen.pop("pipeline", None)
    recipe = chosen.pop("experiment", None)
    terminal.say()
    try:
        found = differences(composer, [], config, chosen)
    except UserError as error:
        terminal.warn(f"Its settings cannot be compared with the defaults in this folder: {error}")
        return typed, []
    rows = [("experiment", recipe, "")] * bool(recipe)
    rows += [(x.key, _text(x.stored), _text(x.composed)) for x in found]
    if rows:
        terminal.show_table(("Setting", "Value", "Default"), rows)
    else:
        terminal.say("Every setting has its default.")
    if "stage.name" in run.tags or config.get("from_run"):  # other runs gave it its settings
        return typed, []
    try:
        return typed, [x.override for x in differences(composer, typed, config, chosen)]
    except UserError:  # the typed overrides do not compose, so every setting is spelt out
        locating = [line for line in typed if key_of(line).startswith("tracking")]
        return locating, [x.override for x in found]


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _show_scores(run: StoredRun) -> None:
    by_metric: dict[str, dict[str, float]] = defaultdict(dict)
    for key, score in sorted(run.metrics.items()):
        split, _, name = key.rpartition("/")
        if split not in ("perf", "system", "train", "val") or not run.has_scores:
            by_metric[name][split] = score
    if splits := sorted({split for scores in by_metric.values() for split in scores}, reverse=True):
        rows = [[name, *map(scores.get, splits)] for name, scores in by_metric.items()]
        terminal.say()
        terminal.show_table(["Score", *splits], rows)


def _show_artifacts(sizes: dict[str, float]) -> None:
    folders: dict[str, list[str]] = defaultdict(list)
    for name in sorted(sizes):
        folders[name.partition("/")[0]].append(name)
    rows = []
    for folder, files in folders.items():
        names = list(dict.fromkeys(name.split("/")[1] for name in files if "/" in name))
        rest = [f"and {len(names) - _FILES_NAMED} more"] * (len(names) > _FILES_NAMED)
        size = bytes_text(int(sum(sizes[name] for name in files if sizes[name] < float("inf"))))
        rows.append((folder, size, ", ".join([*names[:_FILES_NAMED], *rest])))
    if rows:
        terminal.say()
        terminal.show_table(("Artifact", "Size", "Holds"), rows)


def _show_commands(store: Store, run: StoredRun, typed: list[str], more: list[str]) -> None:
    dropped = {"tracking.run_name", *map(key_of, more)}  # a repeat needs a name of its own
    is_alone = not run.is_sweep and "stage.name" not in run.tags
    kept = [
        line
        for line in typed
        if key_of(line) not in dropped
        and not (is_alone and key_of(line).split(".")[0] in ("sweep", "launcher"))
    ]
    facts = {"Stored in": str(run.local_artifacts or run.artifact_uri)}
    if "overrides" in run.tags:
        words = ["-m"] * run.is_sweep + kept + more
        facts["Repeat it"] = f"{terminal.command()} {shlex.join(map(as_typed, words))}".strip()
        if not is_alone or run.params.get("from_run", "None") != "None":
            facts["Caution"] = "That is what was typed. Its YAML files may have changed since."
    if run.has_weights:
        facts["Check it"] = store_command(f"reproduce {run.id[:8]}", store.tracking)
    terminal.say()
    terminal.show_facts(facts)
