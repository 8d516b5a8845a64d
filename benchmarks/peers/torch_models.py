"""Ropeway's models in PyTorch, each for ten classes."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def lenet5(side: int = 28) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, bias=False), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(6, 16, 5, bias=False), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()),
        *(
            nn.Linear(16 * (side // 4 - 3) ** 2, 120),
            nn.ReLU(),
            nn.Linear(120, 84),
            nn.ReLU(),
            nn.Linear(84, 10),
        ),
    )


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10)
    )


def _unit(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.path = nn.Sequential(
            _unit(inputs, outputs, 3, stride), nn.ReLU(), _unit(outputs, outputs, 3)
        )
        self.shortcut = _unit(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.path(x) + self.shortcut(x)).relu()


def resnet20() -> nn.Module:
    widths = [16] * 4 + [32] * 3 + [64] * 3
    blocks = map(_Block, widths[:-1], widths[1:])
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    return nn.Sequential(_unit(1, 16, 3), nn.ReLU(), *blocks, *head)


def _from_torchvision(name: str) -> nn.Module:
    from vision import torchvision

    return torchvision.models.get_model(name, num_classes=10)


def resnet18() -> nn.Module:
    return _from_torchvision("resnet18")


def resnet50() -> nn.Module:
    return _from_torchvision("resnet50")


def mobilenet_v2() -> nn.Module:
    return _from_torchvision("mobilenet_v2")


def vit() -> nn.Module:
    from vision import torchvision

    return torchvision.models.VisionTransformer(128, 16, 4, 4, 64, 256, num_classes=10)


class _Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return (x + super().forward(x)).relu()


def resnet_block() -> nn.Module:
    stem = nn.Conv2d(1, 64, 3, padding=1, bias=False), nn.ReLU(), nn.MaxPool2d(3, 2, ceil_mode=True)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    return nn.Sequential(*stem, _Residual(_unit(64, 64, 1)), *head)


def _two_units(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        _unit(inputs, outputs, 3), nn.ReLU(), _unit(outputs, outputs, 3), nn.ReLU()
    )


class _UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.head = _two_units(3, 16), nn.Conv2d(16, 10, 1)
        self.down = nn.ModuleList(_two_units(n, 2 * n) for n in (16, 32))
        self.narrow = nn.ModuleList(_unit(2 * n, n, 1) for n in (32, 16))
        self.up = nn.ModuleList(_two_units(2 * n, n) for n in (32, 16))

    def forward(self, images: Tensor) -> Tensor:
        x, skips = self.stem(images), []
        for block in self.down:
            skips.append(x)
            x = block(functional.max_pool2d(x, 2))
        for narrow, block in zip(self.narrow, self.up, strict=True):
            x = functional.interpolate(narrow(x), scale_factor=2)
            x = block(torch.cat([skips.pop(), x], 1))
        return self.head(x)


def unet() -> nn.Module:
    return _UNet()


def named(name: str) -> nn.Module:
    """Returns one of these models, or timm's for a name such as timm/resnet18."""
    if not name.startswith("timm/"):
        return globals()[name]()
    import timm

    return timm.create_model(name.removeprefix("timm/"), num_classes=10)
