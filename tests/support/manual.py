"""Follows a page of the manual as its reader would, and checks the output that it shows.

An `sh` block is quick, and a `shell` block takes minutes or downloads weights. Each kind runs on
its own, in the page's order, so a block may rely only on earlier ones of its kind.

A `text` block directly after such a block is part of what those commands print:

- A line of `...` stands for any lines, and `...` within a line for any text, such as a path.
- Spacing, run ids, the processor's name and decimals may differ, except a decimal after `=`.
- All other words and numbers must be as shown.
"""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import platformdirs
from PIL import Image
from sklearn.datasets import load_digits, load_iris

from tests.support import own_tasks, tables, texts, tickets
from tests.support.driving import ROOT, blocks, needs_hub, needs_mindspore, ropeway, serving

_DECIMAL = r"-?\d+(?:\.\d+(?:e[-+]\d+)?|e[-+]\d+)"
# What a page shows, and what may be printed in its place.
_MAY_DIFFER = {
    r" ?\.\.\. ?": ".*",
    r"AMD EPYC(?: with oneDNN [\d.]+\d)?": ".+",
    r"\b[0-9a-f]{4} \([0-9a-f]{8}\)": r"\w{4} \(\w{8}\)",  # the end of a run's name, and its id
    r"\([0-9a-f]{8}\)": r"\(\w{8}\)",
    rf"(?<![=\w.]){_DECIMAL}(?!\.?\d)": _DECIMAL,
}
_DOWNLOADS = "experiment=(transfer|lora|dpo)|HuggingFaceTB|MiniLM|facebook/|=topic( 'model|$)"
_LONG_RECIPES = "experiment=(shakespeare|lora|dpo)"  # whole, they come near a command's time limit


@dataclass(frozen=True)
class Step:
    """A block of commands, and the output that the page shows for it."""

    commands: list[str]  # the arguments of each
    shown: str
    example: str | None  # the folder of the checkout that it changes to


def steps(page, language):
    found = []
    pattern = rf"(?s)```(?:{language})\n(.*?)```(?:\s*```text\n(.*?)```)?"
    for block, shown in re.findall(pattern, page.read_text()):
        commands = re.findall(r"(?m)^(?:python run\.py|ropeway|make run)\b([^#\n]*)", block)
        folder = re.search(r"(?m)^cd (\S+)", block)
        found.append(Step([x.strip() for x in commands], shown, folder and folder[1]))
    return found


def write_files_of(page, folder=Path()):
    """Writes each block that starts with a file's name."""
    for block in blocks(page, "python|yaml"):
        if name := re.match(r"# (\S+\.(?:py|yaml))\n", block):
            (folder / name[1]).parent.mkdir(parents=True, exist_ok=True)
            (folder / name[1]).write_text(block[name.end() :])


def readers_home():
    """Writes the files that the manual names. Returns an environment whose home is here."""
    digits = load_digits()
    for index in np.flatnonzero(digits.target < 3)[:130]:
        folder = Path("new_photos" if index < 10 else f"photos/{digits.target[index]}")
        folder.mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray((digits.images[index] * 15).astype(np.uint8))
        picture.resize((32, 32)).save(folder / f"{index}.png")
    header = ",".join(["label", *(f"pixel{n}" for n in range(64))])
    rows = np.c_[digits.target, digits.data]
    np.savetxt("train.csv", rows, "%d", ",", header=header, comments="")
    iris = load_iris(as_frame=True)
    iris.data.assign(species=iris.target_names[iris.target]).to_csv("flowers.csv", index=False)
    flats, songs = own_tasks.two_amounts(), own_tasks.three_labels()
    for name, source, labels in ("flats", flats, "rent,fees"), ("songs", songs, "calm,sad,loud"):
        rows = np.c_[source.train.inputs, source.train.labels]
        np.savetxt(f"{name}.csv", rows, "%g", ",", header=f"a,b,c,d,e,{labels}", comments="")
    tables.write_customers()
    tickets.write_tickets()
    Path("story.txt").write_text(texts.prose(6000))
    sums = [{"instruction": f"What is {n} + 1?", "output": f"{n + 1}"} for n in range(40)]
    Path("instructions.json").write_text(json.dumps(sums))
    texts.write_lines("pairs.jsonl", [x | {"chosen": x["output"], "rejected": "No"} for x in sums])
    cells = own_tasks.masks().train
    for folder, arrays in ("images", cells.inputs[..., 0]), ("masks", cells.labels):
        Path("cells", folder).mkdir(parents=True)
        for number, array in enumerate(arrays[:20]):
            Image.fromarray(array).save(f"cells/{folder}/{number}.png")
    return {"HOME": str(Path.cwd()), "XDG_CACHE_HOME": platformdirs.user_cache_dir()}


def follow(page, language="sh", folder=Path(), env=None):
    """Runs a page's blocks of one kind in a folder, and returns each command's output."""
    write_files_of(page, folder)
    outputs, faults = [], []
    for step in steps(page, language):
        if step.example:
            shutil.copytree(ROOT / step.example, folder, dirs_exist_ok=True)
        results = [x for arguments in step.commands if (x := _run(arguments, folder, env))]
        printed = "".join(result.stdout for result in results)
        if line := first_stale_line(step.shown, printed):
            faults.append(f"{page.name} shows `{line}`, which is not printed there:\n{printed}")
        outputs += results
    assert not faults, "\n".join(faults)
    return outputs


def _run(arguments, folder, env):
    if arguments == "ui":
        with serving():
            return None
    output = ropeway(prepared(arguments), cwd=folder, env=env)
    assert output.stdout
    assert all(line.startswith("Warning: ") for line in output.stderr.splitlines())
    return output


def prepared(arguments):
    """Returns a command's arguments with a long recipe cut short, if this machine can run it."""
    if re.search("ascend|mindspore", arguments):
        needs_mindspore()
    if re.search(_DOWNLOADS, arguments):
        needs_hub()
    if re.search(_LONG_RECIPES, arguments) and "train.steps" not in arguments:
        arguments += " train.steps=20 schedule.warmup_steps=2"
    return arguments


def first_stale_line(shown, printed):
    """Returns the first shown line that was not printed in its place, or None."""
    lines = _lines(printed)
    places = range(len(lines))  # where the next shown line may be
    for line in _lines(shown):
        if line == "...":
            places = range(min(places, default=len(lines)), len(lines))
            continue
        pattern = re.compile(_as_pattern(line))
        places = [n + 1 for n in places if n < len(lines) and pattern.fullmatch(lines[n])]
        if not places:
            return line
    return None


def _lines(text):
    return [" ".join(line.split()) for line in text.splitlines() if line.strip()]


def _as_pattern(line):
    kinds, patterns = "|".join(f"({x})" for x in _MAY_DIFFER), [*_MAY_DIFFER.values()]
    pattern, end = "", 0
    for part in re.finditer(kinds, line):
        pattern += re.escape(line[end : part.start()]) + patterns[part.lastindex - 1]
        end = part.end()
    return pattern + re.escape(line[end:])
