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


def resnet20(channels: int = 1) -> nn.Module:
    widths = [16] * 4 + [32] * 3 + [64] * 3
    blocks = map(_Block, widths[:-1], widths[1:])
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    return nn.Sequential(_unit(channels, 16, 3), nn.ReLU(), *blocks, *head)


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


class _GptBlock(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int, context: int) -> None:
        super().__init__()
        self.heads, half = heads, width // heads // 2
        angles = torch.outer(torch.arange(context), 10_000 ** (-torch.arange(half) / half))
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())
        self.norms = nn.ModuleList(nn.RMSNorm(width, 1e-5) for _ in range(2))
        self.inputs = nn.ModuleList(nn.Linear(width, width, False) for _ in range(3))
        self.output = nn.Linear(width, width, False)
        self.gate, self.up = nn.Linear(width, hidden, False), nn.Linear(width, hidden, False)
        self.down = nn.Linear(hidden, width, False)

    def _rotated(self, x: Tensor) -> Tensor:
        (first, second), cos, sin = x.chunk(2, -1), self.cos.to(x.dtype), self.sin.to(x.dtype)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norms[0](x)
        q, k, v = (f(normed).unflatten(2, (self.heads, -1)).transpose(1, 2) for f in self.inputs)
        q, k = self._rotated(q), self._rotated(k)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.output(mixed.transpose(1, 2).flatten(2))
        normed = self.norms[1](x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Gpt(nn.Module):
    """A Llama whose output layer shares the embedding's weights."""

    def __init__(
        self, vocabulary: int, layers: int, width: int, heads: int, hidden: int, context: int
    ) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        blocks = (_GptBlock(width, heads, hidden, context) for _ in range(layers))
        self.body = nn.Sequential(*blocks, nn.RMSNorm(width, 1e-5))
        for matrix in (x for x in self.parameters() if x.ndim > 1):
            nn.init.normal_(matrix, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.body(self.embed(tokens)) @ self.embed.weight.T


def named(name: str) -> nn.Module:
    """Returns one of these models, or timm's for a name such as timm/resnet18."""
    if not name.startswith("timm/"):
        return globals()[name]()
    import timm

    return timm.create_model(name.removeprefix("timm/"), num_classes=10)
