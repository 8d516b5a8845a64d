# @package _global_
# A pretrained network with a new head, on a folder of images. It needs dataset.path.
defaults:
  - override /dataset: image_folder
  - override /model: resnet50
  - override /optimizer: adam
  - override /schedule: cosine
  - override /pipeline: finetune

model:
  pretrained: true
optimizer:
  lr: 0.02  # high, because the new head has only a few steps to learn
train:
  epochs: 3
  min_steps: 40  # for each stage, as an epoch of a small folder has only a step or two
