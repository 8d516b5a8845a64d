"""Text as tokens and back: documents, tokenizers, chat templates, the token cache, and sampling.

`tokenizer`, `chat` and `sampling` are copied into served models. They therefore import only each
other, and raise `TextError` where the other modules raise `UserError`.
"""
