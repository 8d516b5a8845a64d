# Predicts the next token at each position.
_target_: ropeway.pipelines.tasks.language_model.LanguageModel
prompt: null  # the prompt for the text sample generated at each validation; null is the start of the validation split
sample_tokens: 64  # the sample's length in tokens; 0 turns samples off
