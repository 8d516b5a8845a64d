"""Text for a language model. Start with `readers/text.py`, which joins these steps.

files ─listing─► paths ─records─► rows ─documents─► texts and chats ─sequences─► tokens

`corpus` caches the tokens, and `windows` cuts them into examples. `prompts` reads the same files
for generation, and `tokenizer_files` reads and writes tokenizers.
"""
