"""A bare PyTorch loop over tensors in memory: MODEL BATCH STEPS."""

import sys
import time

import fashion
import torch
import torch_models

name, size, steps = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
torch.manual_seed(0)
(images, labels), _, _ = fashion.splits()
images, labels = torch.from_numpy(images[:, None]), torch.from_numpy(labels)
model = getattr(torch_models, name)()
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
hits = []
for step, rows in enumerate(torch.randint(len(images), (steps + 1, size))):
    if step == 1:
        started = time.perf_counter()
    logits = model(images[rows])
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(logits, labels[rows]).backward()
    optimizer.step()
    hits.append(logits.argmax(1) == labels[rows])
print("speed", steps * size / (time.perf_counter() - started))
print("accuracy", torch.cat(hits[-10:]).float().mean().item())
