# @package _global_
# A pretrained text encoder with a new head, which also reads a table's other columns, and the recipe for tuning it. Null settings come from the pretrained model's files.
defaults:
  - override /optimizer: adamw
  - override /schedule: cosine

model:
  _target_: ropeway.models.bert.Bert
  pretrained: true  # false trains a small encoder from scratch, with a vocabulary from the data
  usual_weights: [sentence-transformers/all-MiniLM-L6-v2, sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2]
  family: null  # a model_type of transformers, such as roberta or distilbert; null is bert
  layers: null  # transformer blocks; null is 2
  width: null  # the embedding size; null is 128
  heads: null  # attention heads; null is 4
  hidden: null  # the hidden size of the feed-forward layers; null is 4 times the width
  vocabulary: null  # the rows of the word embedding; null is the tokenizer's size
  positions: null  # the rows of the position embedding; null is 512
  segments: null  # the rows of the segment embedding; null is 2
  norm_epsilon: null  # null is 1e-12
  pooling: null  # how the tokens' outputs become one vector: first, mean or max; null is as sentence-transformers says, or else first
  normalize: null  # whether that vector is scaled to length 1; null is as sentence-transformers says, or else false
  dropout: 0.1
  remat: false  # gradient checkpointing: recompute each block in the backward pass, to save memory
  freeze: ${if:${model.pretrained},[body.words],null}  # the word embeddings are most of the weights, and gain little from tuning
  lr_scale:
    '*': ${if:${model.pretrained},30,null}
    body: ${if:${model.pretrained},${if:${model.lora.rank},10,1},null}  # all other layers are new, and learn 30 times as fast
dataset:
  scaling: robust
optimizer:
  lr: ${if:${model.pretrained},1.0e-4,1.0e-3}
  clip_norm: 1.0
schedule:
  warmup_steps: 30
train:
  epochs: 2
  min_steps: 100
