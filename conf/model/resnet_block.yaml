_target_: ropeway.models.resnet.ResNetBlock
channels: 64  # the block's channels; an input with a different number first passes through a 3×3 convolution
norm_momentum: 0.9  # batch norm's momentum: the weight of the old value in the running statistics
norm_epsilon: 1.0e-4
