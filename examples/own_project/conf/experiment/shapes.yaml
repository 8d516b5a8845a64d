# @package _global_
defaults:
  - override /dataset: shapes
  - override /model: small_net
  - override /optimizer: adam

optimizer:
  lr: 0.01
objective:
  _target_: extras.focal_loss
  gamma: 2
metrics:
  confidence: {_target_: extras.confidence, best: max}
train:
  monitor: confidence
augment:
  own:
    half_turn: {_target_: extras.half_turn}
callbacks:
  good_enough: {_target_: extras.GoodEnough, confidence: 0.8}
