"""The GPT of experiment=shakespeare as a bare PyTorch loop: TEXT_FILE STEPS."""

import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

LAYERS, WIDTH, HEADS, HIDDEN, CONTEXT, BATCH = 4, 128, 4, 344, 64, 12
HALF = WIDTH // HEADS // 2
ANGLES = torch.outer(torch.arange(CONTEXT), 10_000 ** (-torch.arange(HALF) / HALF))
COS, SIN = ANGLES.cos(), ANGLES.sin()


def rotated(x: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * COS - second * SIN, second * COS + first * SIN], -1)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(WIDTH, 1e-5) for _ in range(2))
        self.heads = nn.ModuleList(nn.Linear(WIDTH, WIDTH, False) for _ in range(3))
        self.output = nn.Linear(WIDTH, WIDTH, False)
        self.gate, self.up = nn.Linear(WIDTH, HIDDEN, False), nn.Linear(WIDTH, HIDDEN, False)
        self.down = nn.Linear(HIDDEN, WIDTH, False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.norms[0](x)
        q, k, v = (each(normed).unflatten(2, (HEADS, -1)).transpose(1, 2) for each in self.heads)
        mixed = functional.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x = x + self.output(mixed.transpose(1, 2).flatten(2))
        normed = self.norms[1](x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


torch.manual_seed(0)
characters, tokens = torch.tensor([*Path(sys.argv[1]).read_bytes()]).unique(return_inverse=True)
windows, steps = tokens.unfold(0, CONTEXT + 1, CONTEXT + 1), int(sys.argv[2])
embed = nn.Embedding(len(characters), WIDTH)
model = nn.Sequential(embed, *(Block() for _ in range(LAYERS)), nn.RMSNorm(WIDTH, 1e-5))
matrices = [nn.init.normal_(x, std=0.02) for x in model.parameters() if x.ndim > 1]
scales = [x for x in model.parameters() if x.ndim == 1]
groups = [{"params": matrices}, {"params": scales, "weight_decay": 0}]
optimizer = torch.optim.AdamW(groups, 1e-3, (0.9, 0.99), weight_decay=0.1, fused=True)
for step, rows in enumerate(torch.randint(len(windows), (steps + 1, BATCH))):
    if step == 1:
        started = time.perf_counter()
    logits = model(windows[rows, :-1]) @ embed.weight.T
    optimizer.zero_grad()
    functional.cross_entropy(logits.flatten(0, 1), windows[rows, 1:].flatten()).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
print("speed", steps * BATCH * CONTEXT / (time.perf_counter() - started))
