"""The kinds of published model that `model=gpt` and `model=bert` load, by their `model_type`."""

from ropeway.models.families.bert import Bert, DistilBert, Roberta, XlmRoberta
from ropeway.models.families.family import Decoder
from ropeway.models.families.gpt2 import Gpt2
from ropeway.models.families.llama import Llama
from ropeway.models.families.mistral import Mistral
from ropeway.models.families.qwen import Qwen2, Qwen3

DECODERS: dict[str, Decoder] = {x.name: x() for x in (Llama, Mistral, Qwen2, Qwen3, Gpt2)}
ENCODERS: dict[str, Bert] = {x.name: x() for x in (Bert, DistilBert, Roberta, XlmRoberta)}
