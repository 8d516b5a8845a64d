"""A bare PyTorch loop in bf16 on one batch that stays on the card: MODEL BATCH SIDE MODE LOCK.

MODE is `eager` or `compiled`. It prints the examples a second, and the card's peak memory.
"""

import fcntl
import sys
import time
from pathlib import Path

import timm
import torch
import torch_models

name, size, side, mode = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
fcntl.flock(lock := Path(sys.argv[5]).open("a"), fcntl.LOCK_SH)  # noqa: SIM115
torch.backends.cudnn.benchmark = True
if name == "gpt":
    model = torch_models.Gpt(
        32768, layers=12, width=768, heads=12, hidden=2048, context=1024
    ).cuda()
    inputs, labels = torch.randint(32768, (2, size, 1024)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
else:
    model = {
        "resnet20": lambda: torch_models.resnet20(channels=3),
        "resnet18": torch_models.resnet18,
        "vit": lambda: timm.create_model("vit_base_patch16_224", num_classes=10),
    }[name]().to("cuda", memory_format=torch.channels_last)
    inputs = torch.randn(size, 3, side, side).to("cuda", memory_format=torch.channels_last)
    labels = torch.randint(10, (size,)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, fused=True)


def plain_loss() -> torch.Tensor:
    with torch.autocast("cuda", torch.bfloat16):
        return torch.nn.functional.cross_entropy(model(inputs).flatten(0, -2), labels.flatten())


def seconds_for(steps: int) -> float:
    started = time.perf_counter()
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        if name == "gpt":
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    torch.cuda.synchronize()
    return time.perf_counter() - started


loss = torch.compile(plain_loss) if mode == "compiled" else plain_loss
seconds_for(3)
fcntl.flock(lock, fcntl.LOCK_UN)
fcntl.flock(lock, fcntl.LOCK_EX)
seconds_for(5)
print(50 * size / seconds_for(50), torch.cuda.max_memory_allocated())
