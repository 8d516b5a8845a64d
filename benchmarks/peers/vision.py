"""torchvision, whose compiled operators fit only some builds of torch, and are not needed here."""

import torch

try:
    import torchvision
except RuntimeError:
    for operator in "nms", "qnms":
        torch.library.define(f"torchvision::{operator}", "(Tensor a, Tensor b, float c) -> Tensor")
    import torchvision

from torchvision.transforms import v2

__all__ = ["torchvision", "v2"]
