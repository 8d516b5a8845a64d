"""The settings that the files cannot know: `model=auto` and others that depend on the data.

This is the only module of `conf` that calls the layers above it, or timm. They take seconds to
load, so each is named by a string, and imported only for a config that needs its answer.
"""

import importlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from hydra.utils import get_method
from omegaconf import DictConfig, OmegaConf

from ropeway.conf.draft import Draft, fields_of, resolved
from ropeway.conf.inherited import Inherited
from ropeway.conf.overrides import as_line, escaped, key_of
from ropeway.conf.paths import anchored_weights, kind_of_source
from ropeway.conf.schema import TIMM, TORCH
from ropeway.errors import UserError

_SURVEY = "ropeway.pipelines.assembly.survey.advise"
_KIND_OF_TEXT = "ropeway.pipelines.data.readers.text.kind_of"

_AUTO = "auto"
# The option, and the class, whose settings `model=auto` has until the data has been looked at.
_FOR_IMAGES, _UNTIL_CHOSEN = "lenet5", "ropeway.models.lenet.LeNet5"
_FOR_TEXT, _FOR_TABLES = "ropeway.models.bert.Bert", "ropeway.models.tabular.Tabular"
_READERS = "ropeway.pipelines.data.readers"
# The readers whose data is always of one kind, and so need not be read for this.
_CERTAIN_KINDS = {
    **dict.fromkeys(("digits", "mnist", "cifar", "idx", "image_folder", "synthetic"), "images"),
    "image_masks": "masks",
    "text": "a corpus",
}
_LIKELY_KINDS = {"tabular": "features", "diabetes": "features", "text_folder": "text"}
# The option for each kind of data. Those under `auto/` add a recipe to a model that has none.
_OPTIONS = {
    "images": _FOR_IMAGES,
    "masks": "auto/unet",
    "a corpus": "auto/gpt",
    "text": "bert",
    "several kinds of input": "mixed",
    "features": "tabular",
}
# The recipe of `model=tabular`: its batch sizes, and its length within some bounds on the epochs.
_BATCHES, _BATCHES_OF_AN_EPOCH = (16, 256), (8, 1000)
_STEPS, _EPOCHS = 4000, (8, 100)
_UNSEEN_ROWS = 400  # assumed for data that cannot be read beforehand
# For `${if_data:...}`: the kinds of document that hold answers, and chats.
_HOLDING = {"answers": ("messages", "prompt and completion"), "chats": ("messages",)}

Compose = Callable[[Sequence[str], Inherited | None], Draft]


@dataclass(frozen=True)
class Advice:
    """What the data holds, the settings that follow from it, and phrases that tell the user."""

    kind: str = ""  # a key of `_OPTIONS`, or empty if the data was not asked about
    settings: Mapping[str, Any] = field(default_factory=dict)
    remarks: tuple[str, ...] = ()
    rows: int = _UNSEEN_ROWS  # about as many as will train, and the same for every fold
    task: str = ""  # the name of the built-in task, if it is one

    @property
    def lines(self) -> list[str]:
        """The settings as overrides. Their strings are users' text, and refer to nothing."""
        return [
            as_line(key, [escaped(x) if isinstance(x, str) else x for x in value])
            if isinstance(value, list)
            else as_line(key, value)
            for key, value in self.settings.items()
        ]

    def recipe_for(self, model: str) -> dict[str, int | str | None]:
        """Returns values for the settings of `train` that a model's option leaves null."""
        if model != _FOR_TABLES:
            return {}
        (smallest, usual), (fewest, most) = _BATCHES, _BATCHES_OF_AN_EPOCH
        size = max(min(self.rows / fewest, usual), self.rows / most, min(smallest, self.rows / 2))
        batch_size = 2 ** int(math.log2(max(size, 1)))
        epochs = min(max(round(_STEPS * batch_size / self.rows), _EPOCHS[0]), _EPOCHS[1])
        # Accuracy and F1 ignore most of what a model says, and hardly move if a class is rare.
        monitor = "brier" if self.task in ("classification", "multilabel") else None
        return {"batch_size": batch_size, "epochs": epochs, "monitor": monitor}


class _Question(NamedTuple):
    """The settings that the advice depends on."""

    dataset: dict[str, Any]
    task: dict[str, Any]
    weights: object  # `model.pretrained`
    encoders: list[str]  # the weights to choose among, if the data has text


class Adviser:
    """Looks at a config's data, and remembers what it found for the other trials of a sweep."""

    def __init__(self) -> None:
        self._found: dict[str, Advice] = {}

    def advise(
        self, compose: Compose, overrides: Sequence[str], inherited: Inherited | None
    ) -> tuple[Draft, str]:
        """Composes a config with the choices that suit its data, and returns a line on them."""
        early = [line for line in overrides if not _is_for_an_option(line)]
        draft = compose(early, inherited)
        # A `_target_` that is given beside `model=auto` leaves nothing to choose.
        is_auto = draft.choices.get("model") == _AUTO and _model_of(draft) == _UNTIL_CHOSEN
        is_settled = inherited and "model" in inherited.sections.keys() - map(key_of, early)
        model, advice = _AUTO if is_auto else _model_of(draft), Advice()

        def with_bert() -> Draft:
            return compose(_with_model("bert", early), inherited) if is_auto else draft

        if not is_settled and model in (_AUTO, _FOR_TEXT, _FOR_TABLES, TORCH):
            advice = self._advice(model, draft, with_bert)
        has_chosen = is_auto and bool(advice.kind)
        option = _OPTIONS[advice.kind] if has_chosen else _FOR_IMAGES
        lines = [*overrides, *advice.lines]
        if option != _FOR_IMAGES:
            lines = _with_model(option, lines)
        if lines != early:
            draft = compose(lines, inherited)
        for key, value in advice.recipe_for(_model_of(draft)).items():
            train = draft.settings.train
            if not OmegaConf.is_interpolation(train, key) and train[key] is None:
                train[key] = value
        if draft.choices.get("model") in (_AUTO, option):
            draft.choices["model"] = option.rpartition("/")[2]
        said = [f"model={draft.choices['model']}, for {advice.kind}"] if has_chosen else []
        return draft, "; ".join([*said, *advice.remarks])

    def _advice(self, model: str, draft: Draft, with_bert: Callable[[], Draft]) -> Advice:
        """Returns the advice for the `_target_` of a model, or for `_AUTO`."""
        reader = draft.settings.dataset.get("_target_", "")
        module = reader.removeprefix(f"{_READERS}.").partition(".")[0]
        if reader.startswith(_READERS) and module in _CERTAIN_KINDS and model != _FOR_TABLES:
            return Advice(_CERTAIN_KINDS[module])
        guess = Advice(
            _LIKELY_KINDS.get(module, "images"),
            remarks=("that is a guess, as the data could not be read beforehand",),
        )
        if (question := _question(draft, with_bert)) is None:
            return guess
        weights, path = question.weights, question.dataset.get("path")
        is_a_run = isinstance(weights, str) and kind_of_source(anchored_weights(weights)) == "run"
        is_published = bool(weights) and not is_a_run
        needs_text = model in (_FOR_TEXT, TORCH) or (model == _AUTO and is_published)
        request = {
            "dataset": question.dataset,
            "task": question.task,
            "encoders": question.encoders,
            "needs_text": needs_text,
            "is_plain": model == _FOR_TABLES,
        }
        key = json.dumps(request, sort_keys=True)
        if key not in self._found:
            try:
                self._found[key] = get_method(_SURVEY)(**json.loads(key)) or guess
            except UserError:
                # An earlier stage may yet write the data, and a run may know how to read it.
                is_absent = path is not None and not Path(str(path)).expanduser().exists()
                if not (is_a_run or is_absent):
                    raise
                return replace(guess, kind="text") if needs_text and module == "tabular" else guess
        return self._found[key]


def if_data(holds: str, then: object, otherwise: object, *, _root_: DictConfig) -> object:
    """Chooses by whether the first row at `dataset.path` holds "answers", or else "chats"."""
    keys = "path", "encoding", "ignore_columns"
    path, encoding, ignored = (OmegaConf.select(_root_, f"dataset.{key}") for key in keys)
    ignored = (ignored,) if isinstance(ignored, str) else tuple(ignored or ())
    kind = path and get_method(_KIND_OF_TEXT)(str(path), encoding, ignored)
    return then if kind in _HOLDING[holds] else otherwise


def with_timms_weights(settings: dict[str, Any]) -> dict[str, Any]:
    """Fills in `model.usual_weights` for a model of timm's that asks for them."""
    model = settings.get("model")
    if not isinstance(model, dict) or model.get("_target_") not in TIMM:
        return settings
    if model.get("usual_weights") or str(model.get("pretrained")).lower() != "true":
        return settings
    if "." not in (name := str(model.get("model_name"))):  # timm knows its usual tag
        with suppress(ImportError, AttributeError):
            name += "." + importlib.import_module("timm").models.get_pretrained_cfg(name).tag
    return settings | {"model": model | {"usual_weights": f"timm/{name}"}}


def _question(draft: Draft, with_bert: Callable[[], Draft]) -> _Question | None:
    """Returns the settings that the advice depends on, or None if they are incomplete."""
    try:
        bert = with_bert().settings.model
        dataset, task, model = (resolved(draft.settings[x]) for x in ("dataset", "task", "model"))
    except UserError:
        return None
    weights = model.get("pretrained")
    weights = {"true": True, "false": False}.get(str(weights).lower(), weights)
    is_open = str(bert.pretrained).lower() == "true" and OmegaConf.is_list(bert.usual_weights)
    return _Question(dataset, task, weights, list(bert.usual_weights) if is_open else [])


def _with_model(option: str, lines: Sequence[str]) -> list[str]:
    return [f"model={option}", *(line for line in lines if key_of(line) != "model")]


def _model_of(draft: Draft) -> str:
    """Returns the class to advise for. A user's own may have taken the recipe for tables."""
    if draft.choices.get("model") == "tabular":
        return _FOR_TABLES
    return draft.settings.model.get("_target_", "")


def _is_for_an_option(line: str) -> bool:
    """Returns whether an override sets a key that only some models, or their recipes, have."""
    group, _, key = key_of(line).partition(".")
    if group not in ("model", "optimizer", "schedule"):
        return False
    return key not in {"", "_target_", *fields_of(group)}
