"""Tables, from a file's cells to a model's inputs. `readers/tabular.py` joins the steps.

`formats` reads a file as a `Table`. `roles`, `kinds` and `inputs` decide what each column is, and
`fitting` measures an `Encoding` on the training split. Served and exported models carry a copy of
`cells`, `encoding` and `frames`, so these three import nothing else of Ropeway's.
"""
