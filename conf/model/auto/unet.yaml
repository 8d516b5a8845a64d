# @package _global_
defaults:
  - /model/unet@model

train:
  batch_size: 4
