"""A bare PyTorch loop over tensors in memory: MODEL BATCH STEPS DATA [tuned].

DATA is `fashion`, or an .npz file of 8-bit images. Tuned, it has its channels last.
"""

import sys
import time

import fashion
import numpy as np
import torch
import torch_models

name, size, steps = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
torch.manual_seed(0)
if sys.argv[4] == "fashion":
    (images, labels), _, _ = fashion.splits()
    images = images[..., None]
else:
    stored = np.load(sys.argv[4])
    images, labels = stored["x"].astype(np.float32) / 74 - 1.7, stored["y"].astype(np.int64)
layout = torch.channels_last if "tuned" in sys.argv else torch.contiguous_format
images = torch.from_numpy(images).permute(0, 3, 1, 2).clone(memory_format=layout)
labels, model = torch.from_numpy(labels), torch_models.named(name).to(memory_format=layout)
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
