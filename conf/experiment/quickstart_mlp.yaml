# @package _global_
# The usual first program: one hidden layer on MNIST scaled to [0, 1].
defaults:
  - override /dataset: mnist
  - override /model: mlp
  - override /optimizer: adam

dataset:
  val_fraction: 0
  mean: 0
  std: 1
train:
  batch_size: 128
  steps: 1000
