"""Reading and writing tokenizers in the files of `transformers`, and making one of characters."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ropeway.errors import UserError
from ropeway.pipelines import hub
from ropeway.pipelines.data.fields.tokenizer import Tokenizer

DEFINITION, _CONFIG, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
_ROLES_FILE, _GENERATION = "special_tokens_map.json", "generation_config.json"
_MODEL = "config.json"
FILES = DEFINITION, _CONFIG, _TEMPLATE, _ROLES_FILE, _GENERATION, _MODEL
_ROLES = "bos_token", "eos_token", "unk_token", "pad_token"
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


def read(file: Path) -> Tokenizer:
    """Reads a tokenizer.json, and what the files beside it say of special tokens and chats."""
    # Ropeway cuts and pads the windows, so the tokenizer itself must do neither.
    definition = hub.read_json(file) | {"truncation": None, "padding": None}
    config = hub.read_json(file.with_name(_ROLES_FILE)) | hub.read_json(file.with_name(_CONFIG))
    tokens = {role: config[role] for role in _ROLES if config.get(role)}
    ids = hub.read_json(file.with_name(_MODEL)) | hub.read_json(file.with_name(_GENERATION))
    starts, stops = (_as_list(ids.get(f"{role}_id")) for role in ("bos_token", "eos_token"))
    try:
        tokenizer = Tokenizer(
            json.dumps(definition),
            {role: x["content"] if isinstance(x, dict) else x for role, x in tokens.items()},
            stops,
            _chat_template(file.with_name(_TEMPLATE), config.get("chat_template")),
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


def _as_list(ids: int | list[int] | None) -> list[int]:
    return ids if isinstance(ids, list) else [] if ids is None else [ids]


def _chat_template(file: Path, configured: Any) -> str | None:
    if file.exists():
        return file.read_text(encoding="utf-8")
    if isinstance(configured, list):
        return next((x["template"] for x in configured if x["name"] == "default"), None)
    return configured


def write(folder: Path, tokenizer: Tokenizer) -> None:
    """Writes the files from which `AutoTokenizer` loads this tokenizer."""
    (folder / DEFINITION).write_text(tokenizer.definition, encoding="utf-8")
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    hub.write_json(folder / _CONFIG, config | tokenizer.special_tokens)
    hub.write_json(folder / _GENERATION, token_ids(tokenizer))
    if tokenizer.chat_template:
        (folder / _TEMPLATE).write_text(tokenizer.chat_template, encoding="utf-8")


def token_ids(tokenizer: Tokenizer) -> dict[str, Any]:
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
