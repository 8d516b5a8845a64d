"""Each operator gives PyTorch's outputs and gradients, in either layout."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ropeway.models.pytorch.operators import OPERATORS, RANDOM_OPERATORS
from tests.support.importing import Calling, imported, noise, worst_errors


def written_into(x):
    y = x.clone()
    y[:, 1], y[..., 1:5:2] = x[:, 0] * 2, 3
    y[:, :, -1] += 1
    y[y > 1] = 0.5
    return y


def without_gradient(x):
    with torch.no_grad():
        scale = x.square().mean(1, keepdim=True)
    return x * scale + x * x.detach()


def attended(x):
    sees = torch.arange(7)[:, None] > torch.arange(7)  # the first query sees nothing
    attend = F.scaled_dot_product_attention
    return [
        attend(x, x * 2, x + 1),
        attend(x, x, x, is_causal=True, scale=0.2),
        attend(x, x, x, sees),
        attend(x, x, x, x[..., :7], dropout_p=0.2),
        attend(x, x[:, :2, :5], x[:, :2, :5], enable_gqa=True),
    ]


ORDER = torch.tensor([2, 0, 0, 3])
# Each gets images [batch, 4, 7, 9].
FUNCTIONS = {
    "activations": lambda x: [
        *(f(x * 3) for f in (F.relu6, F.elu, F.selu, F.celu, F.gelu, F.silu, F.mish, F.softplus)),
        *(f(x * 3) for f in (F.hardswish, F.hardsigmoid, F.hardtanh, F.leaky_relu, F.logsigmoid)),
        *(F.gelu(x, approximate="tanh"), F.glu(x, 1), F.softsign(x), x.erf(), x.tanh()),
    ],
    "arithmetic": lambda x: [
        *(2 - x, 2 / (x.abs() + 1), x.add(x * x, alpha=3), x**2.0, 2**x, x.abs().add(1).log()),
        *(
            x % 0.7,
            x.fmod(0.7),
            x.div(0.3, rounding_mode="floor"),
            x.div(0.3, rounding_mode="trunc"),
        ),
        *(x.relu().clamp(0, 1), x.maximum(x.flip(1)), x.masked_fill((x > 0) & ~(x > 1), -2)),
        *(x * torch.arange(9), x * x.long(), torch.lerp(x, x.sin(), 0.3), x.tril(), x.nan_to_num()),
    ],
    "reductions": lambda x: [
        *(x.sum((1, 3)), x.mean((2, 3), keepdim=True), x.mean(-1), x.amax(1), x.min(2).values),
        *(x.var(1), x.std((2, 3), correction=0), x.logsumexp(1), x.prod(1), x.cumsum(2)),
        *(x.norm(dim=1), x.relu()[:, :1].norm(dim=1), x.norm(1, 2), F.normalize(x), x.softmax(1)),
        *(x.topk(2, 1).values, x.sort(2).values, x * x.argmax(1, True), x.log_softmax(2)),
    ],
    "shapes": lambda x: [
        *(x.permute(0, 3, 2, 1), x.transpose(1, 3).flatten(2), x[:, 1:, ::2, -3:], x[:, -1]),
        *(torch.cat([x, x * 2], 1), torch.cat([x, x], -1), torch.stack(x.chunk(2, 1), 2)),
        *(x.roll((1, -2), (2, 3)), x.repeat(1, 2, 1, 1), x[:, :1].expand(-1, 3, -1, -1)),
        *(x.unfold(2, 3, 2), F.unfold(x, 3, padding=1), F.pixel_shuffle(x, 2), x.unbind(1)[2]),
        *(F.pad(x, (1, 2, -1, 3), value=2), F.pad(x, (1, 2, 2, 1), "reflect"), x[:, :1].squeeze()),
        *(F.pad(x, (1, 0, 0, 2), "replicate"), F.pad(x, (1, 1, 1, 1), "circular")),
    ],
    "indexing": lambda x: [
        *(x[:, ORDER], x[:, ORDER, :, ORDER], x.index_select(2, ORDER), written_into(x)),
        *(x.gather(1, x.argsort(1)[:, :2, :5]), x.scatter(1, x.argmax(1, True), 1.0)),
        *(
            x.scatter_add(1, x.argmin(1, True), x[:, 1:2]),
            x.repeat_interleave(2, 1),
            without_gradient(x),
        ),
        x[torch.arange(x.shape[0]), x.sum((2, 3)).argmax(1) - 4],
        x[torch.arange(x.shape[0])[:, None, None], torch.arange(4)[:, None]],
        x[:, 0][torch.arange(x.shape[0])[:, None], -torch.arange(7)],
        torch.einsum("bchw, bdhw -> bcd", x, x),
    ],
    "pooling": lambda x: [
        *(F.max_pool2d(x, 2), F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.max_pool1d(x[:, 0], 2)),
        *(F.max_pool2d(x, 2, 3, ceil_mode=True), F.avg_pool2d(x, 2, ceil_mode=True)),
        *(F.avg_pool2d(x, 3, 2, 1, True, False), F.avg_pool2d(x, 4, 2, 1, True, True)),
        *(F.avg_pool1d(x[:, 0], 3, 2), F.max_pool3d(x[:, None], 2), F.max_pool2d(x[:, 0], 2)),
        *(F.adaptive_avg_pool2d(x, (3, 3)), F.adaptive_max_pool2d(x, (2, 4))),
        *(F.adaptive_avg_pool1d(x[:, 0], 1), F.adaptive_max_pool1d(x[:, 0], 2)),
    ],
    "resizing": lambda x: [
        *(F.interpolate(x, (10, 5), mode=m) for m in ("nearest", "bilinear", "bicubic")),
        *(F.interpolate(x, None, 1.7, m) for m in ("nearest", "bilinear", "bicubic")),
        *(F.interpolate(x, 12, mode=m, align_corners=True) for m in ("bilinear", "bicubic")),
        *(F.interpolate(x, (4, 5), mode=m, antialias=True) for m in ("bilinear", "bicubic")),
        F.interpolate(x[:, 0], 4, mode="linear"),
    ],
    "attention": attended,
    "noise": lambda x: [
        *(
            F.dropout(x, 0.3),
            F.dropout2d(x, 0.2),
            x * torch.empty(9).uniform_(2, 3),
            x * torch.empty(9).normal_(2),
            x + torch.randn_like(x),
        ),
        x * (0.8 + torch.rand(x.shape[0], 1, 1, 1)).floor(),
    ],
}
ON_IMAGES = {
    "convolutions": lambda: [
        nn.Conv2d(4, 6, (3, 2), 2, (2, 1), (2, 1), groups=2),
        nn.Conv2d(4, 4, 4, padding="same", bias=False),
        nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect"),
        nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2),
        nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 2, 3)),
        nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 3, 5, 2, bias=False), nn.BatchNorm1d(3)),
        nn.Sequential(
            nn.Unflatten(1, (2, 2)), nn.Conv3d(2, 3, 2, bias=False), nn.BatchNorm3d(3), nn.PReLU(3)
        ),
    ],
    "norms": lambda: [
        *(nn.BatchNorm2d(4, momentum=0.3), nn.BatchNorm2d(4, affine=False), nn.GroupNorm(2, 4)),
        *(nn.BatchNorm2d(4, track_running_stats=False), nn.InstanceNorm2d(4, affine=True)),
        *(nn.LayerNorm(9), nn.LayerNorm((7, 9)), nn.LayerNorm(9, bias=False), nn.RMSNorm(9)),
        *(nn.RMSNorm(9, elementwise_affine=False), nn.LocalResponseNorm(2)),
        nn.utils.parametrizations.spectral_norm(nn.Linear(9, 3)),
    ],
}


def assert_exact(module, inputs):
    errors = worst_errors(*imported(module, inputs), inputs)
    assert max(errors["evaluation"], errors["training"], errors["state"]) < 1e-5, errors
    assert errors["gradients"] < 1e-4, errors


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name):
    torch.manual_seed(0)
    module = Calling(lambda net, x: FUNCTIONS[name](net.conv(x)), conv=nn.Conv2d(4, 4, 1))
    assert_exact(module, noise(7, 9, 4))


@pytest.mark.parametrize("name", ON_IMAGES)
def test_layers_on_images(name):
    torch.manual_seed(0)
    parts = {"conv": nn.Conv2d(4, 4, 1, bias=False), "layers": nn.ModuleList(ON_IMAGES[name]())}
    module = Calling(lambda net, x: [layer(net.conv(x)) for layer in net.layers], **parts)
    assert_exact(module, noise(7, 9, 4))


def test_layers_on_sequences():
    def forward(net, x):
        ids, late = (x[..., 0] * 2).abs().long().clamp(max=4), x[..., 1] > 1
        first, (_, memory) = net.lstm(x)
        turned = x.transpose(0, 1)
        return {
            "lstm": first + memory.sum(0)[:, None],
            "gru": net.gru(turned)[1].transpose(0, 1),
            "attention": net.attention(turned, turned, turned)[0].transpose(0, 1),
            "block": net.block(net.embed(ids), src_key_padding_mask=late),
        }

    torch.manual_seed(0)
    module = Calling(
        forward,
        lstm=nn.LSTM(6, 8, 2, batch_first=True, dropout=0.2, bidirectional=True, proj_size=4),
        gru=nn.GRU(6, 5, bias=False),
        attention=nn.MultiheadAttention(6, 2, 0.1),
        embed=nn.Embedding(5, 6, padding_idx=0),
        block=nn.TransformerEncoderLayer(6, 2, 8, batch_first=True),
    )
    assert_exact(module, noise(5, 6))


def test_every_operator_that_a_stored_graph_may_name_is_still_there():
    stored = Path(__file__).with_name("stored_operators.txt").read_text().split()
    assert not {*stored} - OPERATORS.keys() - RANDOM_OPERATORS.keys()
