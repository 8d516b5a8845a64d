"""Run in .venv-oracles: timm's logits for photographs, and a MobileNetV2 that it writes."""

import sys
from pathlib import Path

import numpy as np
import torch

try:
    import torchvision  # noqa: F401
except RuntimeError:  # its compiled operators, which timm does not use, fit only some torch builds
    for operator in "nms", "qnms":
        torch.library.define(f"torchvision::{operator}", "(Tensor a, Tensor b, float c) -> Tensor")

import timm
from timm.models._hub import save_for_hf

folder = Path(sys.argv[1])
photos = torch.from_numpy(np.load(folder / "photos.npy")).permute(0, 3, 1, 2) / 255


def normalised(model):
    mean, std = (torch.tensor(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    return (photos - mean) / std


torch.manual_seed(0)
mobilenet = timm.create_model("mobilenetv2_100")
with torch.no_grad():
    for layer in mobilenet.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):  # or any two could be swapped unnoticed
            layer.momentum = 1.0
            layer.weight.uniform_(0.5, 1.5)
            layer.bias.normal_(0, 0.5)
    mobilenet(normalised(mobilenet))
save_for_hf(mobilenet, folder / "mobilenet", safe_serialization=True)

models = {n: timm.create_model(f"{n}.a1_in1k", pretrained=True) for n in ("resnet18", "resnet50")}
models["vit"] = timm.create_model("vit_base_patch16_224.augreg2_in21k_ft_in1k", pretrained=True)
with torch.no_grad():
    for name, model in (models | {"mobilenet_v2": mobilenet}).items():
        np.save(folder / f"{name}.npy", model.eval()(normalised(model)).numpy())
