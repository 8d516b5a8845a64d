_target_: ropeway.models.lenet.LeNet5
channels: [6, 16]
hidden: [120, 84]
