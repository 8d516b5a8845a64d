"""Values with a range. Annotate a `_target_`'s parameter with one and its setting is checked."""

from typing import Annotated, Literal

from annotated_types import Ge, Gt, Lt

Count = Annotated[int, Ge(1)]
Natural = Annotated[int, Ge(0)]
Seed = Annotated[int, Ge(0), Lt(2**32)]
Positive = Annotated[float, Gt(0)]
NonNegative = Annotated[float, Ge(0)]
Fraction = Annotated[float, Ge(0), Lt(1)]
Probability = Annotated[float, Gt(0), Lt(1)]

Precision = Literal["fp32", "tf32", "bf16", "fp16"]
Direction = Literal["min", "max"]  # in which a metric is better
SIGNS: dict[Direction, int] = {"max": 1, "min": -1}  # times a score: larger is better
# Standardised for each channel, standardised for each feature, or passed on as they are.
InputKind = Literal["image", "features", "tokens"]
# What a task wants labels that are numbers to become. "auto" leaves it to the numbers themselves,
# and "unchanged" makes classes only of those that count from 0 already.
LabelKind = Literal["classes", "numbers", "auto", "unchanged"]
