# Text for a language model. Each JSONL line has a text field, prompt and completion fields, or a messages field.
_target_: ropeway.pipelines.data.readers.text.load
path: ???  # a text or JSONL file, or a folder of them; they may be gzipped
tokenizer: null  # a Hugging Face name, a folder or a tokenizer.json; null is the pretrained model's tokenizer, or else one token per character
context: null  # the sequence length in tokens; null is 128, or for prompts and messages, enough for the longest example, up to 1024
split_by: auto  # position holds out the end of the text, and document holds out whole documents; auto is document if there are 20 or more
encoding: null  # the text encoding, such as cp1252; null detects it
