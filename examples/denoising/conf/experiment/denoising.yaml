# @package _global_
defaults:
  - override /task: denoising
  - override /dataset: plain_digits
  - override /model: unet
  - override /optimizer: adam

model:
  width: 8
  levels: 2
optimizer:
  lr: 0.01
train:
  epochs: 3
