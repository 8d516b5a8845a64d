# A decoder-only language model. With model.pretrained, null settings come from the pretrained model's config.json.
_target_: ropeway.models.gpt.Gpt
family: null  # a model_type of transformers, such as qwen3 or gpt2; null is llama
layers: null  # transformer blocks; null is 4
width: null  # the embedding size; null is 128
heads: null  # attention heads; null is 4
kv_heads: null  # key and value heads, for grouped-query attention; null is one per attention head
head_size: null  # null is width / heads
hidden: null  # the hidden size of the feed-forward layers; null is about 8/3 of the width, or 4 times it for gpt2
tie_embeddings: null  # whether the output layer shares the embedding's weights; null is true
rope_base: null  # the base of the rotary position embedding (RoPE); null is 10000
rope_scaling: null  # as in a config.json of transformers, with a rope_type of linear, llama3 or yarn
sliding_window: null  # for mistral: the number of tokens that each one attends to; null is all before it
norm_epsilon: null  # the norms' epsilon; null is 1e-5
vocabulary: null  # the vocabulary size (rows of the embedding); null is the tokenizer's
context: null  # the most tokens that the model reads at once, in training or generation; null is dataset.context
dropout: 0.0
remat: false  # gradient checkpointing: recompute each block in the backward pass, to save memory
usual_weights: HuggingFaceTB/SmolLM2-135M
