# Text from a language model: that of from_run, or else model.pretrained.
prompt: ""
tokens: 200  # the most to generate; the model's end token stops it sooner
temperature: 0.8  # 0 is greedy; above that, seed decides what is drawn
top_k: null  # draw only from this many of the likeliest tokens
top_p: null  # draw only from the likeliest tokens that make up this much of the probability
chat: null  # put the prompt into the chat template; null does so for a model trained on messages
stages:
  generate:
    _target_: ropeway.pipelines.stages.generate.Generate
