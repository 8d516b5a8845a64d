"""What is served for a language model: its decoding step and its sampling parameters."""

import jax
import numpy as np

from ropeway.pipelines.data.fields.messages import CHAT_FIELDS
from ropeway.pipelines.data.fields.sampling import Sampling
from ropeway.pipelines.serving.runtime import Flavor, Spec
from ropeway.pipelines.tasks.decoding import context_of, empty_cache, next_logits
from ropeway.pipelines.tasks.language_model import LanguageModel
from ropeway.pipelines.tasks.task import Task
from ropeway.pipelines.trained.blueprint import Blueprint
from ropeway.pipelines.training.interception import cast
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.state import Arrays

# Each step reads the whole cache, so it holds at most this many tokens, or one training window.
_LARGEST_CACHE = 2048
_TOKENS = 200
Cache = list[jax.Array]


def serves_text(task: Task) -> bool:
    """Returns whether a task's model takes prompts and gives texts."""
    return isinstance(task, LanguageModel) and task.can_write


def exported(network: Network, blueprint: Blueprint) -> jax.export.Exported:
    """Exports `next_logits` for any number of new tokens, with the cache as a list of arrays."""
    context = _context(network, blueprint)
    cache, structure = jax.tree.flatten(empty_cache(network.structure, context))

    def extend(arrays: Arrays, tokens: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
        def call(model: object, tokens: jax.Array) -> tuple[jax.Array, object]:
            return next_logits(model, tokens, jax.tree.unflatten(structure, cache))

        logits, extended = network.call(call, network.shapes.with_values(arrays), tokens).result
        return logits, jax.tree.leaves(extended)

    shape = jax.export.symbolic_shape("1, count", constraints=[f"count <= {context}"])
    export = jax.export.export(jax.jit(extend), platforms=["cpu"])
    # A base in half precision is widened when the model is loaded, and not for each token.
    arrays = jax.eval_shape(lambda x: cast(x, np.float32), network.shapes.arrays)
    return export(arrays, jax.ShapeDtypeStruct(shape, np.int32), cache)


def flavor(network: Network, blueprint: Blueprint) -> Flavor:
    """Returns what a language model's folder holds beside its program and weights."""
    language = blueprint.schema.language
    assert language
    shown = {"context": _context(network, blueprint), "chat": language.tokenizer.is_for_chat}
    usual = Sampling.of(language.tokenizer)
    ranges: dict[str, tuple[float, float, float]] = {  # the default, the lowest and the highest
        "tokens": (_TOKENS, 1, 2**16),
        # The chat interface's names for it. 0 leaves it to `tokens`.
        **dict.fromkeys(("max_tokens", "max_completion_tokens"), (0, 0, 2**16)),
        "temperature": (float(usual.temperature), 0, 1000),
        "top_k": (int(usual.top_k or 0), 0, 2**31),  # 0 keeps all tokens
        "top_p": (float(usual.top_p or 1), 1e-6, 1),
        "repetition_penalty": (float(usual.repetition_penalty or 1), 1e-6, 1000),
        "seed": (0, 0, 2**32 - 1),
        "n": (1, 1, 16),
    }
    facts = shown | {"parameters": ranges}
    texts: list[Spec] = [{"type": "string", "required": True}]
    # A list of texts arrives as the column 0, and a table or a dict has the column "prompt". Since
    # a column is an array, MLflow makes one row of a dict, whose prompt may then be a list.
    types: dict[int | str, Spec] = {0: {"type": "string"}}
    types |= {name: {"type": "any"} for name in ("prompt", *CHAT_FIELDS, *ranges)}
    types["messages"] = {"type": "array", "items": {"type": "any"}}
    prompts = [x | {"name": name, "required": False} for name, x in types.items()]
    parameters: list[Spec] = [
        {"name": name, "type": "long" if isinstance(x, int) else "double", "default": x}
        for name, (x, _, _) in ranges.items()
    ]
    schemas: dict[str, list[Spec]] = {
        "inputs": prompts,
        "outputs": texts,
        "params": [x | {"shape": None} for x in parameters],
    }
    return Flavor("text_loader", facts, shown, schemas, ("jinja2", "tokenizers"))


def _context(network: Network, blueprint: Blueprint) -> int:
    window = blueprint.facts["window"]
    return min(context_of(network.structure, window), max(window, _LARGEST_CACHE))
