# Generates text with the language model of from_run, or else with model.pretrained. With input, it answers a file of prompts.
prompt: ""
system: null  # the system message of a chat; null is the chat's own or else the one that all training examples had, and an empty one leaves it to the template
tokens: 200  # the most tokens to generate; the model's end token stops it sooner
temperature: null  # 0 is greedy, and above 0 the sample depends on seed; null is that of the model's generation_config.json, or else 0.8
top_k: null  # sample only from this many of the likeliest tokens; 0 is all, and null is the model's own, or else all
top_p: null  # sample only from the likeliest tokens whose probabilities add up to this; null is the model's own, or else 1
repetition_penalty: null  # above 1, tokens that the text already has are less likely; null is the model's own, or else 1
chat: null  # wrap the prompt in the chat template; null does so if the model was trained on messages
batch_size: 16  # how many of the prompts in input are answered at once
stages:
  generate:
    _target_: ropeway.pipelines.stages.generate.Generate
