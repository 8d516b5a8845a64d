"""The tables and pictures with which the built-in tasks show their data and their results.

`classes`, `labels`, `amounts` and `masks` each serve one task, and share the other modules. A task
imports them only when it reports, so that the training step needs no drawing or terminal code.
"""
