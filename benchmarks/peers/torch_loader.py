"""PyTorch's DataLoader on a folder of JPEGs, with crop and flip, in its second epoch: FOLDER."""

import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

PADDING = 16


class Folder(Dataset):
    """As torchvision's ImageFolder with RandomCrop, RandomHorizontalFlip and PILToTensor."""

    files = sorted(Path(sys.argv[1]).rglob("*.jpg"))

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = Image.open(self.files[index]).convert("RGB")
        left, top = torch.randint(-PADDING, PADDING + 1, (2,)).tolist()
        image = image.crop((left, top, left + image.width, top + image.height))
        if torch.rand(()) < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return torch.from_numpy(np.array(image)), int(self.files[index].parent.name)


loader = DataLoader(
    Folder(), 32, shuffle=True, drop_last=True, num_workers=1, persistent_workers=True
)
for _ in range(2):
    started = time.perf_counter()
    count = sum(len(labels) for _, labels in loader)
print("speed", count / (time.perf_counter() - started))
