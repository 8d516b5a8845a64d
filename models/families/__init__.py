"""The kinds of published model that `model=gpt` and `model=bert` load, by their `model_type`.

A family is a class that describes one kind, and an entry in the table below. Start with
`family.py`, then read `llama.py`. `tests/models/test_families.py` compares every entry with
transformers.

May import `models.protocols` and `models.rope`, and no model.
"""

from ropeway.models.families.bert import Bert, DistilBert, Roberta, XlmRoberta
from ropeway.models.families.family import Decoder, Encoder
from ropeway.models.families.gpt2 import Gpt2
from ropeway.models.families.llama import Llama
from ropeway.models.families.mistral import Mistral
from ropeway.models.families.qwen import Qwen2, Qwen3

FAMILIES = (
    Llama(),
    Mistral(),
    Qwen2(),
    Qwen3(),
    Gpt2(),
    Bert(),
    DistilBert(),
    Roberta(),
    XlmRoberta(),
)
DECODERS = {family.name: family for family in FAMILIES if isinstance(family, Decoder)}
ENCODERS = {family.name: family for family in FAMILIES if isinstance(family, Encoder)}
