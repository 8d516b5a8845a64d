# @package _global_
# lenet_mnist on two devices that start from the same weights, with 32 images per device in a batch.
defaults:
  - lenet_mnist
  - override /parallel: data

parallel:
  devices: 2
train:
  batch_size: 64
  epochs: 1
