"""Tuning a text encoder as a bare loop with transformers: MODEL CSV_FILE BATCH STEPS [grouped].

Each batch is padded to its longest text. With `grouped`, texts of similar length share a batch, as
with the Trainer's option for that. The recipe is that of Ropeway's `model=bert`.
"""

import sys
import time

import pandas as pd
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel, AutoTokenizer

name, file, size, steps = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
table = pd.read_csv(file)
tokens = list(map(torch.tensor, AutoTokenizer.from_pretrained(name)([*table["text"]]).input_ids))
labels = torch.tensor(pd.factorize(table["category"])[0])
torch.manual_seed(0)
body = AutoModel.from_pretrained(name, attention_probs_dropout_prob=0, add_pooling_layer=False)
body.train().get_input_embeddings().requires_grad_(False)
head = torch.nn.Linear(body.config.hidden_size, int(labels.max()) + 1)
trained = [x for x in (*body.parameters(), *head.parameters()) if x.requires_grad]
optimizer = torch.optim.AdamW(trained, 1e-4, fused=True)
order = torch.randperm(len(tokens))[: (steps + 1) * size]
if sys.argv[5:]:
    pools = order.split(50 * size)
    order = torch.cat([x[torch.tensor([len(tokens[n]) for n in x]).argsort()] for x in pools])
for step, rows in enumerate(order.reshape(-1, size)[torch.randperm(steps + 1)]):
    if step == 1:
        started = time.perf_counter()
    ids = pad_sequence([tokens[row] for row in rows], True)
    is_real = ids != 0
    outputs = body(input_ids=ids, attention_mask=is_real).last_hidden_state
    means = (outputs * is_real[..., None]).sum(1) / is_real.sum(1, keepdim=True)
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(head(means), labels[rows]).backward()
    torch.nn.utils.clip_grad_norm_(trained, 1.0)
    optimizer.step()
print("speed", steps * size / (time.perf_counter() - started))
