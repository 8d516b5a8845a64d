"""Finding a table's columns, and proposing a field for each. `readers/tabular.py` joins the steps.

`formats` reads a file as a `Table`. `roles`, `kinds` and `inputs` decide what each column is, and
`values` reads them.
"""
