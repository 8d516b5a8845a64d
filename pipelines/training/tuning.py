"""Which parameters learn, and how fast: `model.freeze` and `model.lr_scale`."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from ropeway.conf.schema import ModelConfig
from ropeway.errors import UserError
from ropeway.pipelines.training.state import Arrays, Weights


@dataclass(frozen=True, eq=False)
class Tuning:
    rates: dict[str, float]  # each parameter that learns, and its share of the learning rate
    frozen: frozenset[str]  # parameters and statistics

    @classmethod
    def of(cls, model: ModelConfig, shapes: Weights) -> "Tuning":
        names = [*shapes.params, *shapes.statistics]
        frozen = {x for pattern in model.freeze or () for x in _matches(pattern, names, "freeze")}
        rates = {name: 1.0 for name in shapes.params if name not in frozen}
        if not rates:
            raise UserError("model.freeze leaves no parameter to train. Freeze less.")
        for pattern, share in sorted((model.lr_scale or {}).items(), key=lambda pair: len(pair[0])):
            rates |= {x: share for x in _matches(pattern, names, "lr_scale") if x in rates}
        return cls(rates, frozenset(frozen))

    def learning(self, params: Arrays) -> Arrays:
        return {name: params[name] for name in self.rates}


def _matches(pattern: str, names: list[str], key: str) -> list[str]:
    """A pattern that fits a layer fits all that is inside it."""
    if found := [x for x in names if fnmatchcase(x, pattern) or fnmatchcase(x, f"{pattern}.*")]:
        return found
    layers = dict.fromkeys(".".join(name.split(".")[:-1][:3]) for name in names)
    raise UserError(
        f"model.{key} has {pattern}, which fits no layer. The layers are {', '.join(layers)}."
    )
