"""Turning a table's cells into a model's inputs. `readers/tabular.py` joins the steps.

`formats` reads a file as a `Table`. `roles`, `kinds` and `inputs` decide what each column is, and
`fitting` measures an `Encoding` on the training split. Served and exported models carry a copy of
`cells`, `encoding` and `frames`, so these three import nothing else of Ropeway's.

A *gap* is a missing value, such as an empty cell or NA. A *stray* is a cell that is not of its
column's kind, such as a word among numbers.
"""
