"""torchvision's crop and flip on decoded images, with a process on each core: SIDE PADDING STEPS.

Each image gets its own draw, and they are stacked into batches, as in a `DataLoader`'s workers.
Nothing is sent between the processes.
"""

import multiprocessing
import os
import sys
import time

import torch
from vision import v2

BATCH, IMAGES = 128, 1024
side, padding, steps = map(int, sys.argv[1:])
torch.set_num_threads(1)
images = torch.randint(256, (IMAGES, 3, side, side), dtype=torch.uint8)
change = v2.Compose([v2.RandomCrop(side, padding), v2.RandomHorizontalFlip()])


def images_a_second(count: int) -> float:
    started = time.perf_counter()
    for _ in range(count):
        torch.stack([change(images[n]) for n in torch.randint(IMAGES, (BATCH,)).tolist()])
    return count * BATCH / (time.perf_counter() - started)


images_a_second(2)
cores = len(os.sched_getaffinity(0))
with multiprocessing.get_context("fork").Pool(cores) as pool:
    print("speed", sum(pool.map(images_a_second, [steps // cores] * cores)))
