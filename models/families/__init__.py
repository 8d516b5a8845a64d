"""The kinds of published language model that `model=gpt` loads, by their `model_type`."""

from ropeway.models.families.family import Family
from ropeway.models.families.gpt2 import Gpt2
from ropeway.models.families.llama import Llama
from ropeway.models.families.mistral import Mistral
from ropeway.models.families.qwen import Qwen2, Qwen3

FAMILIES: dict[str, Family] = {x.name: x() for x in (Llama, Mistral, Qwen2, Qwen3, Gpt2)}
