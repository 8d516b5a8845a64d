# A Llama-style language model. With model.pretrained, null settings come from the pretrained model's config.json.
_target_: ropeway.models.gpt.Gpt
layers: null  # transformer blocks; null is 4
width: null  # the embedding size; null is 128
heads: null  # attention heads; null is 4
kv_heads: null  # key and value heads, for grouped-query attention; null is one per attention head
head_size: null  # null is width / heads
hidden: null  # the hidden size of the SwiGLU feed-forward layers; null is about 8/3 of the width
tie_embeddings: null  # whether the output layer shares the embedding's weights; null is true
rope_base: null  # the base of the rotary position embedding (RoPE); null is 10000
norm_epsilon: null  # RMS norm's epsilon; null is 1e-5
vocabulary: null  # the vocabulary size (rows of the embedding); null is the tokenizer's
context: null  # the most tokens that the model reads at once, in training or generation; null is dataset.context
dropout: 0.0
remat: false  # gradient checkpointing: recompute each block in the backward pass, to save memory
usual_weights: HuggingFaceTB/SmolLM2-135M
