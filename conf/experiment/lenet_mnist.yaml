# @package _global_
# LeNet5 as in MindSpore's model zoo.
defaults:
  - override /dataset: mnist
  - override /model: lenet5
  - override /optimizer: momentum

dataset:
  val_fraction: 0
  image_size: 32
  mean: 0.1307
  std: 0.3081
train:
  batch_size: 32
  epochs: 10
