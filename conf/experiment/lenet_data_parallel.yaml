# @package _global_
# A few steps on eight devices with averaged gradients, to compare with one device.
defaults:
  - override /dataset: synthetic
  - override /model: lenet5
  - override /optimizer: momentum
  - override /parallel: data

dataset:
  labels: one_hot
  val_fraction: 0
optimizer:
  lr: 0.1
parallel:
  devices: 8
train:
  steps: 5
  log_every: 1
