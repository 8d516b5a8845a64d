# @package _global_
# Any classifier or backbone of timm or transformers, for images or text, with a new head and a recipe for tuning it. It needs model.pretrained, and the extra `torch`.
defaults:
  - override /optimizer: adamw
  - override /schedule: cosine

model:
  _target_: ropeway.models.pytorch.published.create
  pretrained: ???  # a Hugging Face name or a folder, such as facebook/dinov2-small
  freeze: ['*.norm']  # a short run cannot renew batch norm's statistics, and the other weights rely on them
  lr_scale:
    '*': 200
    body: ${if:${model.lora.rank},10,1}  # the head is new, and learns 200 times as fast
optimizer:
  lr: 3.0e-5
  clip_norm: 1.0
schedule:
  warmup_steps: 10
train:
  epochs: 3
  min_steps: 60
