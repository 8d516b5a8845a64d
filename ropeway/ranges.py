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
Direction = Literal["min", "max"]  # whether a metric is better when lower or when higher
SIGNS: dict[Direction, int] = {"max": 1, "min": -1}  # a score times its sign is better when larger
# Images are standardised for each channel, features one by one, and tokens not at all.
Scaling = Literal["standard", "robust"]
InputKind = Literal["image", "features", "tokens"]
# How a reader treats labels that are numbers. "auto" decides from their values, and "unchanged"
# takes them as classes only if they count from 0 already. "pairs" asks a text's rows for a chosen
# and a rejected answer.
LabelKind = Literal["classes", "numbers", "auto", "unchanged", "pairs"]
