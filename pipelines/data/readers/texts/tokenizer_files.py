"""Reading and writing tokenizers in the files of `transformers`, and making one of characters."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ropeway.errors import UserError
from ropeway.pipelines.data.fields import vocabulary
from ropeway.pipelines.data.fields.tokenizer import Tokenizer
from ropeway.pipelines.system import hub

DEFINITION, _CONFIG, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
_ROLES_FILE, _GENERATION = "special_tokens_map.json", "generation_config.json"
_MODEL, _TOOL_TEMPLATE = "config.json", "additional_chat_templates/tool_use.jinja"
_WORD_PIECES = "vocab.txt"
FILES = (
    DEFINITION,
    _WORD_PIECES,
    _CONFIG,
    _TEMPLATE,
    _TOOL_TEMPLATE,
    _ROLES_FILE,
    _GENERATION,
    _MODEL,
)
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_SAMPLING = "temperature", "top_k", "top_p", "repetition_penalty"
_END = "<|end|>"


def named(name: str) -> Tokenizer:
    """Returns the tokenizer that `dataset.tokenizer` names: a path, or a repository on the hub."""
    path = Path(name)
    if not path.is_absolute():
        path = hub.download("dataset.tokenizer", name, FILES)
    if not (file := path if path.is_file() else path / DEFINITION).exists():
        raise UserError(
            f"dataset.tokenizer={name} has no {DEFINITION}. Give that file, or a folder or a "
            "Hugging Face name that has it."
        )
    return read(file)


def read(file: Path, model_folder: Path | None = None) -> Tokenizer:
    """Reads a tokenizer.json, and what the files beside it say of special tokens and chats.

    `model_folder` has the model's configs, if they need not be beside it.
    """
    # Ropeway cuts and pads the windows, so the tokenizer itself must do neither.
    definition = hub.read_json(file) | {"truncation": None, "padding": None}
    config = hub.read_json(file.with_name(_ROLES_FILE)) | hub.read_json(file.with_name(_CONFIG))
    tokens = {role: config[role] for role in _ROLES if config.get(role)}
    folder = model_folder or file.parent
    generation = hub.read_json(file.with_name(_GENERATION)) or hub.read_json(folder / _GENERATION)
    ids = hub.read_json(folder / _MODEL) | generation
    starts, stops = (_as_list(ids.get(f"{role}_id")) for role in ("bos_token", "eos_token"))
    try:
        tokenizer = Tokenizer(
            json.dumps(_with_llamas_spaces(definition, config)),
            {role: x["content"] if isinstance(x, dict) else x for role, x in tokens.items()},
            stops,
            _chat_template(file.parent, config.get("chat_template")),
            sampling=_sampling(generation),
        )
        by_id = {number: token for token, number in tokenizer.vocabulary.items()}
    except Exception as error:  # `tokenizers` raises plain `Exception`
        raise UserError(
            f"{file} is not a tokenizer that Hugging Face `tokenizers` reads ({str(error)[:200]}). "
            "Save it again with transformers."
        ) from error
    # If the tokenizer's files name no start or end token, the model's config gives its id.
    numbered = {"bos_token": starts, "eos_token": stops}
    from_config = {role: by_id[x[0]] for role, x in numbered.items() if x and x[0] in by_id}
    return replace(tokenizer, special_tokens=from_config | tokenizer.special_tokens)


def of_encoder(folder: Path, origin: str, *, lower_case: bool = False) -> Tokenizer:
    """Returns a text encoder's tokenizer, from its tokenizer.json or from BERT's vocab.txt."""
    config = hub.read_json(folder / _CONFIG)
    if (folder / DEFINITION).exists():
        tokenizer = read(folder / DEFINITION)
    elif (folder / _WORD_PIECES).exists():
        tokens = (folder / _WORD_PIECES).read_text("utf-8").removesuffix("\n").split("\n")
        tokenizer = vocabulary.word_pieces(tokens, lower_case=config.get("do_lower_case", True))
    else:
        raise UserError(
            f"model.pretrained={origin} has no {DEFINITION}. Put it beside the weights."
        )
    # Many repositories leave these to the defaults of a class in transformers.
    spellings = {f"{x}_token": (f"[{x.upper()}]", f"<{x}>") for x in ("pad", "unk")}
    usual = {k: x for k, both in spellings.items() for x in both if x in tokenizer.vocabulary}
    if end := tokenizer.special_tokens.get("eos_token"):  # with which a language model pads
        usual = {"pad_token": end} | usual
    definition = json.loads(tokenizer.definition)
    normalizer = definition.get("normalizer") or {}
    if normalizer.get("type") == "BertNormalizer":  # transformers prefers this setting
        normalizer["lowercase"] = config.get("do_lower_case", normalizer.get("lowercase"))
    if lower_case:
        steps = [{"type": "Lowercase"}, *filter(None, [normalizer])]
        definition["normalizer"] = {"type": "Sequence", "normalizers": steps}
    return Tokenizer(json.dumps(definition), usual | tokenizer.special_tokens)


def _as_list(ids: int | list[int] | None) -> list[int]:
    return ids if isinstance(ids, list) else [] if ids is None else [ids]


def _with_llamas_spaces(definition: dict[str, Any], config: dict[str, object]) -> dict[str, Any]:
    """Returns the definition as `LlamaTokenizer` rebuilds it.

    Llama 2's file puts a space after each special token, which transformers does only if `legacy`.
    """
    is_llamas = str(config.get("tokenizer_class")).startswith("LlamaTokenizer")
    if not (is_llamas and definition["model"].get("byte_fallback")):
        return definition
    scheme = "always" if config.get("legacy") else "first"
    scheme = "never" if config.get("add_prefix_space") is False else scheme
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return definition | {"normalizer": None, "pre_tokenizer": spaces}


def _sampling(generation: dict[str, object]) -> dict[str, float]:
    given = {name: x for name in _SAMPLING if isinstance(x := generation.get(name), int | float)}
    return given | ({"temperature": 0.0} if generation.get("do_sample") is False else {})


def _chat_template(folder: Path, configured: Any) -> str | None:
    """Returns the template, with any that is meant for tools as a branch of it."""
    named = {"default": configured}
    if isinstance(configured, list):
        named = {x["name"]: x["template"] for x in configured}
    for name, file in ("default", folder / _TEMPLATE), ("tool_use", folder / _TOOL_TEMPLATE):
        named |= {name: file.read_text(encoding="utf-8")} if file.exists() else {}
    if not (named.get("default") and named.get("tool_use")):
        return named.get("default")
    # Jinja drops a template's last line feed, and the first one after a tag.
    branches = (named[name].removesuffix("\n") for name in ("tool_use", "default"))
    return "{{% if tools is not none %}}\n{}{{%+ else %}}\n{}{{%+ endif %}}".format(*branches)


def write(folder: Path, tokenizer: Tokenizer, **settings: object) -> None:
    """Writes the files from which `AutoTokenizer` loads this tokenizer, with these settings."""
    (folder / DEFINITION).write_text(tokenizer.definition, encoding="utf-8")
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    hub.write_json(folder / _CONFIG, config | tokenizer.special_tokens | settings)


def write_for_generating(folder: Path, tokenizer: Tokenizer) -> None:
    """Writes a language model's tokenizer, with its chat template and how it samples."""
    write(folder, tokenizer)
    sampling = dict(tokenizer.sampling)
    if sampling.keys() - {"repetition_penalty"}:
        sampling["do_sample"] = sampling.get("temperature") != 0
    if sampling.get("do_sample") is False:  # transformers refuses these without sampling
        sampling = {name: x for name, x in sampling.items() if name not in _SAMPLING[:3]}
    hub.write_json(folder / _GENERATION, token_ids(tokenizer) | sampling)
    if template := tokenizer.chat_template:
        (folder / _TEMPLATE).write_text(_default_system(tokenizer) + template, encoding="utf-8")


def _default_system(tokenizer: Tokenizer) -> str:
    """Returns the start of a template that gives a chat the system message of the training."""
    if tokenizer.system is None:
        return ""
    message = json.dumps({"role": "system", "content": tokenizer.system}, ensure_ascii=False)
    return (
        "{% if messages[0]['role'] != 'system' %}"
        f"{{% set messages = [{message}] + messages %}}{{% endif %}}\n"
    )


def token_ids(tokenizer: Tokenizer) -> dict[str, int | list[int] | None]:
    """Returns the entries of a model's config that give its start and end tokens."""
    start = next(iter(tokenizer.special_ids("bos_token")), None)
    return {"bos_token_id": start, "eos_token_id": sorted(tokenizer.end_ids) or None}


def of_characters(characters: Iterable[str], *, has_end: bool) -> Tokenizer:
    """Returns a tokenizer with a token for each character and, with `has_end`, an end token."""
    ends = [_END] if has_end else []
    tokens = sorted({*characters, *"".join(ends)}) + ends
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    end = {"id": len(tokens) - 1, "content": _END, "special": True, **flags}
    definition = {
        "version": "1.0",
        "added_tokens": [end] if has_end else [],
        **dict.fromkeys(("normalizer", "pre_tokenizer", "post_processor")),
        "decoder": {"type": "Fuse"},
        "model": {"type": "BPE", "vocab": {x: n for n, x in enumerate(tokens)}, "merges": []},
    }
    roles = dict.fromkeys(("bos_token", "eos_token"), _END) if has_end else {}
    return Tokenizer(json.dumps(definition), roles)
