"""The GPT of experiment=shakespeare as a bare PyTorch loop: TEXT_FILE STEPS."""

import sys
import time
from pathlib import Path

import torch
import torch_models
from torch import nn
from torch.nn import functional

CONTEXT, BATCH = 64, 12

torch.manual_seed(0)
characters, tokens = torch.tensor([*Path(sys.argv[1]).read_bytes()]).unique(return_inverse=True)
windows, steps = tokens.unfold(0, CONTEXT + 1, CONTEXT + 1), int(sys.argv[2])
model = torch_models.Gpt(len(characters), layers=4, width=128, heads=4, hidden=344, context=CONTEXT)
matrices = [x for x in model.parameters() if x.ndim > 1]
scales = [x for x in model.parameters() if x.ndim == 1]
groups = [{"params": matrices}, {"params": scales, "weight_decay": 0}]
optimizer = torch.optim.AdamW(groups, 1e-3, (0.9, 0.99), weight_decay=0.1, fused=True)
for step, rows in enumerate(torch.randint(len(windows), (steps + 1, BATCH))):
    if step == 1:
        started = time.perf_counter()
    logits = model(windows[rows, :-1])
    optimizer.zero_grad()
    functional.cross_entropy(logits.flatten(0, 1), windows[rows, 1:].flatten()).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
print("speed", steps * BATCH * CONTEXT / (time.perf_counter() - started))
