# He et al.'s network for CIFAR, with 1×1 convolutions where a shortcut changes shape.
_target_: ropeway.models.resnet.ResNet
blocks: [3, 3, 3]  # in each stage; a later stage halves the sides and doubles the width
width: 16
bottleneck: false
stem: small  # one 3×3 convolution; large quarters the sides
