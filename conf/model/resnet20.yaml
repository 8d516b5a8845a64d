# He et al.'s network for CIFAR, with 1×1 convolutions where a shortcut changes shape.
_target_: ropeway.models.resnet.ResNet
blocks: [3, 3, 3]  # residual blocks per stage; each stage after the first halves the resolution and doubles the channels
width: 16  # channels in the first stage
bottleneck: false  # use bottleneck blocks instead of basic ones
stem: small  # small is one 3×3 convolution; large is a 7×7 convolution and max-pooling, which downsample by 4
