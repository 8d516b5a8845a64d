# Direct preference optimization (DPO), on rows with a chosen and a rejected answer.
_target_: ropeway.pipelines.tasks.preference.Preference
beta: 0.1  # the higher it is, the closer the model stays to its teacher, which is the initial weights unless teachers.reference names another
prompt: null  # the prompt for the text sample generated at each validation; null is the start of the validation split
sample_tokens: 64  # the sample's length in tokens; 0 turns samples off
