_target_: ropeway.models.lenet.LeNet5
channels: [6, 16]  # output channels of the two convolutions
hidden: [120, 84]  # sizes of the two hidden dense layers
