"""`model=auto`, and the other settings that depend on what the data holds."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hydra.utils import get_method

from ropeway.conf.overrides import as_line, escaped
from ropeway.conf.schema import TORCH, anchored_weights, kind_of_source
from ropeway.errors import UserError

AUTO = "auto"
# The option, and the class, whose settings `model=auto` has until the data has been looked at.
FOR_IMAGES, UNTIL_CHOSEN = "lenet5", "ropeway.models.lenet.LeNet5"
_SURVEY = "ropeway.pipelines.assembly.survey.advise"
_READERS = "ropeway.pipelines.data.readers"
_FOR_TEXT, FOR_TABLES = "ropeway.models.bert.Bert", "ropeway.models.tabular.Tabular"
# The readers whose data is always of one kind, and so need not be read for this.
_OF_ONE_KIND = {
    "images": ("digits", "mnist", "cifar", "idx", "image_folder", "synthetic"),
    "masks": ("image_masks",),
    "a corpus": ("text",),
}
# The option for each kind of data. Those under `auto/` add a recipe to a model that has none.
_OPTIONS = {
    "images": FOR_IMAGES,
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


@dataclass(frozen=True)
class Advice:
    """What the data holds, the settings that follow from it, and phrases that tell the user."""

    kind: str = ""  # a key of `_OPTIONS`, or empty if the data was not asked about
    settings: Mapping[str, Any] = field(default_factory=dict)
    remarks: tuple[str, ...] = ()
    rows: int = _UNSEEN_ROWS  # about as many as will train, and the same for every fold
    task: str = ""  # the name of the built-in task, if it is one

    @property
    def option(self) -> str:
        return _OPTIONS[self.kind]

    @property
    def lines(self) -> list[str]:
        """The settings as overrides. Their strings are users' text, and refer to nothing."""
        return [
            as_line(key, [escaped(x) if isinstance(x, str) else x for x in value])
            if isinstance(value, list)
            else as_line(key, value)
            for key, value in self.settings.items()
        ]

    def recipe_for(self, model: str) -> dict[str, Any]:
        """Returns values for the settings of `train` that a model's option leaves null."""
        if model != FOR_TABLES:
            return {}
        (smallest, usual), (fewest, most) = _BATCHES, _BATCHES_OF_AN_EPOCH
        size = max(min(self.rows / fewest, usual), self.rows / most, min(smallest, self.rows / 2))
        batch_size = 2 ** int(math.log2(max(size, 1)))
        epochs = min(max(round(_STEPS * batch_size / self.rows), _EPOCHS[0]), _EPOCHS[1])
        # Accuracy and F1 ignore most of what a model says, and hardly move if a class is rare.
        monitor = "brier" if self.task in ("classification", "multilabel") else None
        return {"batch_size": batch_size, "epochs": epochs, "monitor": monitor}


class Adviser:
    """Looks at a config's data, and remembers what it found for the other trials of a sweep."""

    def __init__(self) -> None:
        self._found: dict[str, Advice] = {}

    def __call__(
        self, model: str, reader: str, sections: Callable[[], dict[str, Any] | None]
    ) -> Advice:
        """Returns the advice for the `_target_` of a model, or `AUTO`, and that of a dataset.

        `sections` gives the resolved settings, or None if they are incomplete.
        """
        if model not in (AUTO, _FOR_TEXT, FOR_TABLES, TORCH):
            return Advice()
        module = reader.removeprefix(f"{_READERS}.").partition(".")[0]
        for kind, modules in _OF_ONE_KIND.items():
            if reader.startswith(_READERS) and module in modules and model != FOR_TABLES:
                return Advice(kind)
        kind = {"tabular": "features", "diabetes": "features", "text_folder": "text"}.get(
            module, "images"
        )
        usual = Advice(kind, remarks=("that is a guess, as the data could not be read beforehand",))
        if (request := sections()) is None:
            return usual
        weights, path = request.pop("weights"), request["dataset"].get("path")
        is_a_run = isinstance(weights, str) and kind_of_source(anchored_weights(weights)) == "run"
        needs_text = model in (_FOR_TEXT, TORCH) or (
            model == AUTO and bool(weights and not is_a_run)
        )
        wishes = {"needs_text": needs_text, "is_plain": model == FOR_TABLES}
        key = json.dumps(request | wishes, sort_keys=True)
        if key not in self._found:
            try:
                self._found[key] = get_method(_SURVEY)(**json.loads(key)) or usual
            except UserError:
                # An earlier stage may yet write the data, and a run may know how to read it.
                is_absent = path is not None and not Path(str(path)).expanduser().exists()
                if not (is_a_run or is_absent):
                    raise
                return replace(usual, kind="text") if needs_text and module == "tabular" else usual
        return self._found[key]
