# Text, instructions or chats for a language model.
_target_: ropeway.pipelines.data.readers.text.load
path: ???  # a text, JSON, JSONL or Parquet file, or a folder of them; they may be gzipped
tokenizer: null  # a Hugging Face name, a folder or a tokenizer.json; null is the pretrained model's tokenizer, or else one token per character
context: null  # the sequence length in tokens; null is 128 for plain text, and otherwise enough for the longest example
max_context: null  # the most that a null context may become; null is the pretrained model's own context
split_by: auto  # position holds out the end of the text, and document holds out whole documents; auto is document if there are 20 or more
ignore_columns: null  # fields of the rows to treat as absent
date: null  # the date that a chat template is told, as 2025-01-31; null is the day on which the run starts
encoding: null  # the text encoding, such as cp1252; null detects it
