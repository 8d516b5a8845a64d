"""Short texts with labels, a small pretrained encoder as transformers stores one, and its sums."""

import json
import random
import string
from pathlib import Path

import numpy as np
import pandas as pd
from safetensors.numpy import save_file
from scipy.special import erf, softmax

TOPICS = {
    "billing": ["invoice", "refund", "charge"],
    "delivery": ["parcel", "courier", "late"],
    "login": ["password", "locked", "account"],
}
FILLERS = ["my", "the", "please", "help", "with", "again", "today", "is", "about", "thanks"]
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
LETTERS = string.ascii_lowercase + string.digits
VOCABULARY = [*SPECIAL, *LETTERS, *(f"##{x}" for x in LETTERS), *".,!?", *FILLERS]
VOCABULARY += [word for words in TOPICS.values() for word in words]
TABLE = "dataset=table dataset.path=tickets.csv dataset.label_column=topic"
TUNING = f"{TABLE} model.pretrained=encoder"
WIDTH, HEADS, LAYERS = 16, 2, 2


def sentence(draw, keyword, longest=12):
    words = [*draw.choices(FILLERS, k=draw.randint(3, longest)), keyword]
    return " ".join(draw.sample(words, len(words)))


def tickets(count=120, seed=0, longest=12):
    draw = random.Random(seed)
    topics = draw.choices([*TOPICS], k=count)
    texts = [sentence(draw, draw.choice(TOPICS[x]), longest) for x in topics]
    return pd.DataFrame({"id": [f"T{n:04}" for n in range(count)], "body": texts, "topic": topics})


def write_tickets(**options):
    (table := tickets(**options)).to_csv("tickets.csv", index=False)
    return table


def write_encoder(folder="encoder", pooling="mean", vocabulary=VOCABULARY, layers=LAYERS, **config):
    """A BERT with a vocab.txt and, given a pooling, the files of sentence-transformers."""
    (folder := Path(folder)).mkdir(exist_ok=True)
    (folder / "vocab.txt").write_text("".join(f"{x}\n" for x in vocabulary))
    sizes = {"hidden_size": WIDTH, "intermediate_size": 24, "num_attention_heads": HEADS}
    sizes |= {"num_hidden_layers": layers, "max_position_embeddings": 80, "layer_norm_eps": 1e-3}
    stated = {"model_type": "bert", "vocab_size": len(vocabulary)} | sizes | config
    (folder / "config.json").write_text(json.dumps(stated))
    rows = {"word": len(vocabulary), "position": 80, "token_type": 2}
    shapes = {f"embeddings.{k}_embeddings": (n, WIDTH) for k, n in rows.items()}
    shapes |= {"embeddings.LayerNorm": (WIDTH,), "pooler.dense": (WIDTH, WIDTH)}
    for layer in range(layers):
        own = {f"attention.self.{x}": (WIDTH, WIDTH) for x in ("query", "key", "value")}
        own |= {"attention.output.dense": (WIDTH, WIDTH), "attention.output.LayerNorm": (WIDTH,)}
        own |= {"intermediate.dense": (24, WIDTH), "output.dense": (WIDTH, 24)}
        own |= {"output.LayerNorm": (WIDTH,)}
        shapes |= {f"encoder.layer.{layer}.{name}": x for name, x in own.items()}
    draw, arrays = np.random.RandomState(0), {}
    for name, shape in shapes.items():
        arrays[f"{name}.weight"] = draw.normal(len(shape) == 1, 1 if "word" in name else 0.2, shape)
        if "_embeddings" not in name:
            arrays[f"{name}.bias"] = draw.normal(0, 0.1, shape[0])
    save_file({k: x.astype(np.float32) for k, x in arrays.items()}, folder / "model.safetensors")
    if pooling:
        kinds = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
        modules = [
            {"type": f"sentence_transformers.models.{k}", "path": x} for k, x in kinds.items()
        ]
        (folder / "modules.json").write_text(json.dumps(modules))
        (folder / "1_Pooling").mkdir(exist_ok=True)
        flag = {"mean": "mean_tokens", "max": "max_tokens", "cls": "cls_token"}.get(
            pooling, pooling
        )
        (folder / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{flag}": True}))
        (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 64}')
    return arrays


def bert_outputs(arrays, *texts):
    """The outputs [tokens, width] for one text or a pair of whole words, in float64."""
    tokens, segments = ["[CLS]"], [0]
    for segment, text in enumerate(texts):
        tokens += (own := [*text.split(), "[SEP]"])
        segments += [segment] * len(own)

    def dense(x, name):
        return x @ arrays[f"{name}.weight"].T + arrays[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-3)
        return x * arrays[f"{name}.LayerNorm.weight"] + arrays[f"{name}.LayerNorm.bias"]

    rows = {"word": [*map(VOCABULARY.index, tokens)], "position": range(len(tokens))}
    rows["token_type"] = segments
    x = norm(
        sum(arrays[f"embeddings.{k}_embeddings.weight"][n] for k, n in rows.items()), "embeddings"
    )
    for layer in (f"encoder.layer.{n}" for n in range(LAYERS)):
        q, k, v = (
            np.split(dense(x, f"{layer}.attention.self.{name}"), HEADS, axis=1)
            for name in ("query", "key", "value")
        )
        shares = [softmax(q[n] @ k[n].T / np.sqrt(WIDTH / HEADS), axis=1) for n in range(HEADS)]
        mixed = np.hstack([shares[n] @ v[n] for n in range(HEADS)])
        x = norm(x + dense(mixed, f"{layer}.attention.output.dense"), f"{layer}.attention.output")
        hidden = dense(x, f"{layer}.intermediate.dense")
        hidden *= (1 + erf(hidden / np.sqrt(2))) / 2
        x = norm(x + dense(hidden, f"{layer}.output.dense"), f"{layer}.output")
    return x


def sentence_vectors(arrays, texts):
    means = np.stack([bert_outputs(arrays, text).mean(axis=0) for text in texts])
    return means / np.linalg.norm(means, axis=1, keepdims=True)


def as_strings():
    table = tickets()
    return ropeway_source(table["body"].tolist(), table["topic"].tolist())


def as_features():
    x = np.random.RandomState(0).normal(size=(80, 5))
    return ropeway_source(x, (x[:, 0] > 0).astype(int))


def ropeway_source(inputs, labels):
    import ropeway

    return ropeway.Source(ropeway.Examples(inputs, labels))
