# Text for a language model. A line of JSONL has text, or prompt and completion, or messages.
_target_: ropeway.pipelines.data.readers.text.load
path: ???  # a text or JSONL file, or a folder of them; they may be gzipped
tokenizer: null  # a Hugging Face name, a folder or a tokenizer.json; null is the model's, or characters
context: null  # tokens in a window; null is 128, or for prompts and messages the longest, up to 1024
split_by: auto  # position holds out the end, and document whole ones; auto is document from 20 on
encoding: null  # such as cp1252; null is UTF-8, or what a byte order mark says
