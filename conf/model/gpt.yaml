# A Llama-style language model. With model.pretrained, what is null here comes from its config.json.
_target_: ropeway.models.gpt.Gpt
layers: null  # null is 4
width: null  # null is 128
heads: null  # null is 4
kv_heads: null  # key and value heads, each shared by a group of heads; null is one for each head
head_size: null  # null is width / heads
hidden: null  # SwiGLU's units; null is 8/3 of the width
tie_embeddings: null  # whether the embedding is the output layer too; null is true
rope_base: null  # of the rotary positions; null is 10000
norm_epsilon: null  # null is 1e-5
vocabulary: null  # rows of the embedding; null is the tokenizer's size
context: null  # the most tokens that it reads when it generates; null is dataset.context
dropout: 0.0
remat: false  # compute each block again in the backward pass, to save memory
usual_weights: HuggingFaceTB/SmolLM2-135M
