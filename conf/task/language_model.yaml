# The next token at each position.
_target_: ropeway.pipelines.tasks.language_model.LanguageModel
prompt: null  # of the sample at each validation; null is the start of the validation split
sample_tokens: 64  # its length; 0 writes none
