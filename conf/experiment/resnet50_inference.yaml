# @package _global_
# Times ResNet-50 inference on a device and on the reference CPU, and checks whether they predict the same labels.
defaults:
  - override /dataset: synthetic
  - override /model: resnet50
  - override /pipeline: benchmark

dataset:
  shape: [224, 224, 3]
  classes: 1000
  train_size: 32
  test_size: 0
  val_fraction: 0
train:
  batch_size: 8
pipeline:
  warmup: 2
  steps: 10
