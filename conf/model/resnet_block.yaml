_target_: ropeway.models.resnet.ResNetBlock
channels: 64  # inputs with another number of channels pass through a stem first
norm_momentum: 0.9  # the weight of the old statistic
norm_epsilon: 1.0e-4
