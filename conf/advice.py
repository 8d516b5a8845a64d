"""`model=auto`, and the other settings that depend on what the data holds."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from hydra.utils import get_method

from ropeway.conf.overrides import as_line, escaped

AUTO = "auto"
FOR_IMAGES = "lenet5"  # whose settings `model=auto` has until the data has been looked at
_SURVEY = "ropeway.pipelines.assembly.survey.advise"
_READERS = "ropeway.pipelines.data.readers"
_FOR_TEXT = "ropeway.models.bert.Bert"
# The readers whose data is always of one kind, and so need not be read for this.
_OF_ONE_KIND = {
    "images": ("digits", "mnist", "cifar", "idx", "image_folder", "synthetic"),
    "masks": ("image_masks",),
    "a corpus": ("text",),
    "features": ("diabetes",),
}
# The option for each kind of data. Those under `auto/` add a recipe to a model that has none.
_OPTIONS = {
    "images": FOR_IMAGES,
    "masks": "auto/unet",
    "a corpus": "auto/gpt",
    "text": "bert",
    "several kinds of input": "mixed",
    "features": "mlp",
}


@dataclass(frozen=True)
class Advice:
    """What the data holds, the settings that follow from it, and phrases that tell the user."""

    kind: str = ""  # a key of `_OPTIONS`, or empty if the data was not asked about
    settings: Mapping[str, Any] = field(default_factory=dict)
    remarks: tuple[str, ...] = ()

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


class Adviser:
    """Looks at a config's data, and remembers what it found for the other trials of a sweep."""

    def __init__(self) -> None:
        self._found: dict[str, Advice] = {}

    def __call__(
        self, model: str, reader: str, sections: Callable[[], Mapping[str, Any] | None]
    ) -> Advice:
        """Returns the advice for the `_target_` of a model, or `AUTO`, and that of a dataset.

        `sections` gives the resolved settings, or None if they are incomplete.
        """
        if model not in (AUTO, _FOR_TEXT):
            return Advice()
        module = reader.removeprefix(f"{_READERS}.").partition(".")[0]
        for kind, modules in _OF_ONE_KIND.items():
            if reader.startswith(_READERS) and module in modules:
                return Advice(kind)
        # The data may be a later stage's output. If it is faulty instead, the job says so.
        usual = Advice({"tabular": "features", "text_folder": "text"}.get(module, "images"))
        if (request := sections()) is None:
            return usual
        key = json.dumps(dict(request, needs_text=model != AUTO), sort_keys=True)
        if key not in self._found:
            self._found[key] = get_method(_SURVEY)(**json.loads(key)) or usual
        return self._found[key]
