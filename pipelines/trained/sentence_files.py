"""The files in which sentence-transformers says how an encoder's outputs become one vector."""

from pathlib import Path
from typing import Any

from ropeway.pipelines.system import hub

_MODULES, _POOLING, _CONFIG = "modules.json", "1_Pooling/config.json", "sentence_bert_config.json"
_PROMPTS = "config_sentence_transformers.json"
FILES = _MODULES, _POOLING, _CONFIG, _PROMPTS
_FLAGS = {
    "first": "pooling_mode_cls_token",
    "mean": "pooling_mode_mean_tokens",
    "max": "pooling_mode_max_tokens",
}
_KINDS = ("Transformer", "Pooling", "Normalize")


def read(folder: Path) -> dict[str, Any]:
    """Returns a model's `pooling`, `normalize` and `length`, and any `unknown` module.

    The result is empty if the folder has no such files.
    """
    if not (modules := hub.read_json(folder / _MODULES, list)):
        return {}
    paths = {str(x.get("type")).rpartition(".")[2]: x.get("path", "") for x in modules}
    stated = hub.read_json(folder / paths.get("Pooling", "") / "config.json")
    config = hub.read_json(folder / _CONFIG)
    names = {flag: name for name, flag in _FLAGS.items()} | {"cls": "first"}
    modes = [k for k, x in stated.items() if k.startswith("pooling_mode_") and x]
    modes = stated.get("pooling_mode") or modes
    pooling = "+".join(names.get(x, x) for x in ([modes] if isinstance(modes, str) else modes))
    unknown = [*paths.keys() - _KINDS, *[f"Pooling by {pooling}"] * (pooling not in _FLAGS)]
    prompts = hub.read_json(folder / _PROMPTS)
    if prompt := (prompts.get("prompts") or {}).get(prompts.get("default_prompt_name")):
        unknown.append(f"the default prompt {prompt!r} of {_PROMPTS}")
    return {
        "pooling": pooling,
        "normalize": "Normalize" in paths,
        "length": config.get("max_seq_length"),
        "lower_case": bool(config.get("do_lower_case")),
        "unknown": ", ".join(sorted(unknown)),
    }


def write(folder: Path, width: int, length: int, *, pooling: str, normalize: bool) -> None:
    """Writes the files with which sentence-transformers gives the vectors that Ropeway does."""
    modules = [
        {
            "idx": index,
            "name": str(index),
            "path": f"{index}_{kind}" if index else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for index, kind in enumerate(_KINDS[: 2 + normalize])
    ]
    hub.write_json(folder / _MODULES, modules)
    (folder / _POOLING).parent.mkdir(exist_ok=True)
    flags = {flag: name == pooling for name, flag in _FLAGS.items()}
    hub.write_json(folder / _POOLING, {"word_embedding_dimension": width} | flags)
    hub.write_json(folder / _CONFIG, {"max_seq_length": length, "do_lower_case": False})
