"""Small texts, a small pretrained Llama as transformers stores one, and its arithmetic in NumPy."""

import json
import random
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

SMALL_GPT = "model=gpt model.layers=2 model.width=16 model.heads=4 model.kv_heads=2"
WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "dog", "ran", "to", "it"]
CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 6,
    "max_position_embeddings": 96,
    "rms_norm_eps": 1e-3,
    "rope_theta": 50.0,
    "rope_scaling": None,
    "tie_word_embeddings": False,
    "vocab_size": 272,  # with a few rows to spare
    "bos_token_id": 260,
    "eos_token_id": 261,
}


def prose(words=1500, seed=0):
    draw = random.Random(seed)
    return "\n".join(" ".join(draw.choices(WORDS, k=10)) + "." for _ in range(words // 10))


def write_prose(file="prose.txt", **options):
    """Returns the overrides that read it."""
    Path(file).write_text(prose(**options))
    return f"dataset=text dataset.path={file} dataset.context=16"


def write_lines(file, records):
    Path(file).write_text("".join(json.dumps(x, ensure_ascii=False) + "\n" for x in records))


def chat(*contents, **fields):
    """A row of messages by the user and the assistant in turn."""
    turns = zip(["user", "assistant"] * len(contents), contents, strict=False)
    return {"messages": [{"role": role, "content": x} for role, x in turns]} | fields


def windows(data, split="train"):
    """Each window's whole text, and the text of the labels that count. A pair gives two."""
    batch = data.splits[split].take(np.arange(len(data.splits[split])))
    decode, found = data.source.schema.language.tokenizer.decode, []
    rows = (
        np.moveaxis(batch[x], 1, -1).reshape(-1, batch[x].shape[1]) for x in ("inputs", "labels")
    )
    for inputs, labels in zip(*rows, strict=True):
        last = np.flatnonzero(labels >= 0)[-1]
        found.append((decode([*inputs[: last + 1], labels[last]]), decode(labels[labels >= 0])))
    return found


def write_tokenizer(folder, template=CHAT_TEMPLATE):
    """Byte-level BPE, as GPT-2's: the 256 bytes, four merges, and a start and an end token."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = iter(range(256, 512))
    tokens = [chr(byte if byte in printable else next(others)) for byte in range(256)]
    merges = [["a", "t"], ["t", "h"], ["th", "e"], ["Ġ", "a"]]
    tokens += ["".join(pair) for pair in merges] + ["<s>", "</s>"]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    definition = {
        "version": "1.0",
        "added_tokens": [
            {"id": n, "content": tokens[n], "special": True, **flags} for n in (260, 261)
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {x: n for n, x in enumerate(tokens)}, "merges": merges},
    }
    end = {"__type": "AddedToken", "content": "</s>"}
    config = {"bos_token": "<s>", "eos_token": end, "chat_template": template}
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "tokenizer.json").write_text(json.dumps(definition))
    Path(folder, "tokenizer_config.json").write_text(json.dumps(config))


def write_llama(folder="llama", seed=0, shards=1, dtype=np.float32, **changes):
    """Returns its arrays, by their names in transformers."""
    config, draw = CONFIG | changes, np.random.RandomState(seed)
    shapes = {"model.embed_tokens": (config["vocab_size"], 16), "model.norm": (16,)}
    shapes |= {} if config["tie_word_embeddings"] else {"lm_head": (config["vocab_size"], 16)}
    for layer in range(2):
        own = {"input_layernorm": (16,), "post_attention_layernorm": (16,)}
        own |= {f"self_attn.{x}_proj": (n, 16) for x, n in zip("qkv", (24, 12, 12), strict=True)}
        own |= {"self_attn.o_proj": (16, 24), "mlp.down_proj": (16, 24)}
        own |= {"mlp.gate_proj": (24, 16), "mlp.up_proj": (24, 16)}
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
    arrays = {
        f"{name}.weight": draw.normal(len(shape) == 1, 0.3, shape).astype(dtype)
        for name, shape in shapes.items()
    }
    write_tokenizer(folder)
    Path(folder, "config.json").write_text(json.dumps(config))
    names = (
        [f"model-{n}.safetensors" for n in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    files = {name: names[n % shards] for n, name in enumerate(arrays)}
    for file in names:
        save_file({k: x for k, x in arrays.items() if files[k] == file}, Path(folder, file))
    if shards > 1:
        Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return arrays


def llama_logits(arrays, config, tokens):
    """For one row of tokens, in float64, a head at a time and with rotations as complex numbers."""
    weights = {name.removesuffix(".weight"): x.astype(float) for name, x in arrays.items()}
    heads, size = config["num_attention_heads"], config["head_dim"]
    group, half = heads // config["num_key_value_heads"], size // 2
    angles = np.outer(range(len(tokens)), config["rope_theta"] ** (-np.arange(half) / half))

    def norm(x, name):
        return x / np.sqrt((x**2).mean(1, keepdims=True) + config["rms_norm_eps"]) * weights[name]

    def turned(x):
        return (x[:, :half] + 1j * x[:, half:]) * np.exp(1j * angles)

    x = weights["model.embed_tokens"][tokens]
    for layer in (f"model.layers.{n}" for n in range(config["num_hidden_layers"])):
        normed, mixed = norm(x, f"{layer}.input_layernorm"), []
        q, k, v = (
            (normed @ weights[f"{layer}.self_attn.{name}_proj"].T).reshape(len(x), -1, size)
            for name in "qkv"
        )
        for head in range(heads):
            scores = (turned(q[:, head]) @ turned(k[:, head // group]).conj().T).real
            shares = np.tril(np.exp(scores / np.sqrt(size)))
            mixed.append(shares / shares.sum(1, keepdims=True) @ v[:, head // group])
        x = x + np.hstack(mixed) @ weights[f"{layer}.self_attn.o_proj"].T
        normed = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (normed @ weights[f"{layer}.mlp.{name}_proj"].T for name in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ weights[f"{layer}.mlp.down_proj"].T
    return norm(x, "model.norm") @ weights.get("lm_head", weights["model.embed_tokens"]).T
