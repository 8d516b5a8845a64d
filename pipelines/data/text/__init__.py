"""Text as tokens and back: documents, tokenizers, chat templates, the token cache, and sampling.

`tokenizer`, `chat` and `sampling` are copied into served models, so they import only each other,
and raise `TextError` where the others raise `UserError`.
"""
