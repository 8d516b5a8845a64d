"""Published architectures, made small, give PyTorch's outputs, gradients and statistics."""

import numpy as np
import pytest
import timm
import torch
import transformers
from timm.models import byobnet, efficientnet, ghostnet, mobilenetv3, regnet

from ropeway.models.pytorch.adapter import Inputs, Tokens
from tests.support.importing import imported, noise, worst_errors

pytestmark = pytest.mark.slow

OF_VIT = {"depth": 2, "embed_dim": 16, "num_heads": 2, "img_size": 56}
GHOSTS = [[[3, 16, 16, 0, 1]], [[3, 48, 24, 0, 2]], [[5, 72, 40, 0.25, 2], [3, 80, 40, 0, 1]]]
REGNET = regnet.RegNetCfg(w0=8, wa=12, wm=2, group_size=8, depth=5, se_ratio=0.25)
TIMM = {
    "convnext_atto": {"depths": (1, 1, 2, 1), "dims": (8, 16, 16, 24), "conv_mlp": False},
    "efficientnet_b0": lambda **x: efficientnet._gen_efficientnet(
        "efficientnet_b0", 0.25, 0.2, **x
    ),
    "tf_efficientnetv2_b0": lambda **x: efficientnet._gen_efficientnetv2_base(
        "tf_efficientnetv2_b0", 0.25, 0.1, pad_type="same", bn_eps=1e-3, **x
    ),
    "mobilenetv3_small_050": lambda **x: mobilenetv3.mobilenetv3_small_050(**x),
    "regnety_002": lambda **x: regnet.RegNet(REGNET, **x),
    "resnetblur18": {"layers": (1, 1, 1, 1), "channels": (8, 8, 16, 16)},
    "deit_tiny_distilled_patch16_224": OF_VIT,
    "swin_tiny_patch4_window7_224": {
        **{"depths": (2, 2), "num_heads": (2, 2), "embed_dim": 8, "img_size": 56}
    },
    "mobilevit_xxs": lambda **x: byobnet.ByobNet(_small_mobilevit(), **x),
    "vit_small_patch14_dinov2": OF_VIT,
    "poolformer_s12": lambda **x: timm.models.metaformer.MetaFormer(
        depths=(1, 2), dims=(8, 16), **x
    ),
    "ghostnet_050": lambda drop_path_rate, **x: ghostnet.GhostNet(GHOSTS, width=0.5, **x),
}
OF_TEXT = {"vocab_size": 30, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
OF_TEXT |= {"intermediate_size": 24, "pad_token_id": 1}
TRANSFORMERS = {
    "modernbert": OF_TEXT | {"local_attention": 4, "global_attn_every_n_layers": 2},
    "mpnet": OF_TEXT,
    "deberta-v2": OF_TEXT
    | {"relative_attention": True, "position_buckets": 4, "pos_att_type": ["p2c", "c2p"]},
    "dinov2": {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2},
    "resnet": {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 2]},
}


def _small_mobilevit():
    config = timm.models.mobilevit.model_cfgs["mobilevit_xxs"]
    return type(config)(**vars(config) | {"blocks": config.blocks[::2][:2], "num_features": 32})


def assert_agree(adapter, graph, inputs):
    errors = worst_errors(adapter, graph, inputs)
    assert max(errors["evaluation"], errors["training"], errors["state"]) < 5e-5, errors
    assert errors["gradients"] < 1e-3, errors


@pytest.mark.parametrize("name", TIMM)
def test_timm(name):
    torch.manual_seed(0)
    small, given = TIMM[name], {"num_classes": 5, "drop_rate": 0.1, "drop_path_rate": 0.1}
    module = small(**given) if callable(small) else timm.create_model(name, **small, **given)
    assert_agree(*imported(module, inputs := noise(56, 56, 3)), inputs)


@pytest.mark.parametrize("kind", TRANSFORMERS)
def test_transformers(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, num_labels=3, **TRANSFORMERS[kind])
    if "vocab_size" not in TRANSFORMERS[kind]:
        module = transformers.AutoModelForImageClassification.from_config(config)
        return assert_agree(*imported(module, inputs := noise(56, 56, 3)), inputs)
    ids = np.random.RandomState(0).randint(2, 30, (3, 16), np.int32)
    ids[0, 5:] = ids[1, 9:] = 1
    long, short = (
        Inputs({"inputs": x}, text=Tokens("inputs", 1, None)) for x in (ids, ids[:, :11])
    )
    module = transformers.AutoModelForSequenceClassification.from_config(config)
    adapter, graph = imported(module, long, any_length=True)
    assert graph.ignores_padding
    return assert_agree(adapter, graph, short)
