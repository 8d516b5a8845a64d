"""PyTorch modules and datasets as users write them."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from timm.layers import DropPath
from torch import nn

import ropeway


class Net(nn.Module):
    def __init__(self, num_classes, rate=0.0, limit=100.0, pretrained=False):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.gain = nn.Parameter(torch.ones(64) * (1 + pretrained), requires_grad=False)
        self.hidden, self.skip = nn.Linear(64, 64), DropPath(rate)
        self.dropout, self.classifier = nn.Dropout(rate), nn.Linear(64, num_classes)
        self.limit = limit

    def forward(self, images):
        x = self.features(images).view(images.size(0), -1) * self.gain
        x = x + self.skip(self.hidden(x).tanh())
        return self.classifier(self.dropout(x.clamp(max=self.limit)))


class Tied(nn.Module):
    """Reads its rows as a sequence that comes before the batch, through one layer twice."""

    def __init__(self, num_classes):
        super().__init__()
        self.first = self.again = nn.Linear(8, 8)
        self.back, self.out = nn.Linear(8, 8), nn.Linear(8, num_classes)
        self.back.weight = self.first.weight
        self.register_buffer("order", torch.randperm(8))

    def forward(self, images):
        x = self.again(self.first(images[:, 0].transpose(0, 1)[self.order]).relu())
        x = F.dropout(self.back(x), 0.3, self.training)
        return self.out(x.mean(0) + F.dropout(self.back.bias, 0.5, self.training))


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


FAULTS = {
    "operator": lambda x: x.digamma(),
    "branch": lambda x: x if x.sum() > 0 else -x,
    "size": lambda x: x + x[x > 0].mean(),
    "loop": lambda x: torch.stack([row * 2 for row in x]),
    "numpy": lambda x: x + torch.tensor(np.sin(x.detach().numpy())),
    "backward": _Reversed.apply,
    "mixing": lambda x: x - x.mean(0),
}


class _Odd(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def forward(self, x):
        return FAULTS[self.fault](x)


def faulty(fault, num_classes):
    middle = nn.Sequential(nn.Linear(64, 6), _Odd(fault))
    return nn.Sequential(nn.Flatten(), middle, nn.Linear(6, num_classes))


class LayerDrop(nn.Module):
    def __init__(self, num_classes, rate, has_own_generator):
        super().__init__()
        self.hidden, self.out = nn.Linear(64, 64), nn.Linear(64, num_classes)
        self.rate, self.draws = rate, np.random.default_rng(0) if has_own_generator else np.random

    def forward(self, images):
        x, is_dropped = images.flatten(1), self.draws.random() < self.rate
        return self.out(x if self.training and is_dropped else x + self.hidden(x))


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(12, 4), nn.Linear(4, 2)

    def forward(self, ids):
        return self.out(self.embed(ids).mean(1))


def ids():
    rows = torch.randint(12, (96, 5), generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(rows, (rows[:, 0] > 5).long())


class Jittered(torch.utils.data.Dataset):
    """Each image holds its index, and a draw from each of the global generators."""

    def __init__(self, moves_labels=False):
        self.moves_labels = moves_labels

    def __len__(self):
        return 64

    def __getitem__(self, index):
        image = torch.zeros(1, 8, 8)
        image[0, 0, :4] = torch.tensor([index, torch.rand(()), np.random.rand(), random.random()])
        return image, (index + (self.moves_labels and random.random() < 0.5)) % 2


class Row(nn.Module):
    """Gives one number for a row, from a layer that learns its size and a part that rests."""

    def __init__(self, is_positive=False):
        super().__init__()
        self.fixed = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout()).requires_grad_(False).eval()
        self.out, self.is_positive = nn.LazyLinear(1), is_positive

    def forward(self, x):
        y = self.out(self.fixed(x)).squeeze(1)
        return F.softplus(y) if self.is_positive else y


class Sampling(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.out = nn.LSTM(1, 4, batch_first=True), nn.Linear(4, 2)

    def forward(self, x):
        mean = self.lstm(x[..., None])[0][:, -1]
        return self.out(torch.distributions.Normal(mean, 0.1).rsample() if self.training else mean)


def rows(are_classes=False):
    x = torch.randn(200, 3)
    labels = (x[:, 0] > 0).long() if are_classes else 20 + 3 * x[:, 0]
    parts = torch.utils.data.random_split(torch.utils.data.TensorDataset(x, labels), [140, 30, 30])
    return ropeway.Source(parts[0], val=parts[1], test=parts[2])


def pictures(are_masks=False):
    x = torch.randn(40, 1, 8, 8)
    return torch.utils.data.TensorDataset(x, (x > 0).long() if are_masks else 2 * x)
