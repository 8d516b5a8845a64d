# @package _global_
# The line above lets this file set any key. Choose it with experiment=first.
defaults:
  - override /dataset: my_data
  - override /model: my_model
  - override /optimizer: adam

optimizer:
  lr: 0.003
train:
  epochs: 10
  batch_size: 32
