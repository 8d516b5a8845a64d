# Generates text with the language model of from_run, or else with model.pretrained.
prompt: ""
tokens: 200  # the most tokens to generate; the model's end token stops it sooner
temperature: 0.8  # the sampling temperature; 0 is greedy, and above 0 the sample depends on seed
top_k: null  # sample only from this many of the likeliest tokens
top_p: null  # sample only from the likeliest tokens whose probabilities add up to this
chat: null  # wrap the prompt in the chat template; null does so if the model was trained on messages
stages:
  generate:
    _target_: ropeway.pipelines.stages.generate.Generate
