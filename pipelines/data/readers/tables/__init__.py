"""Finding a table's columns, and proposing a field for each. Start with `readers/tabular.py`.

| Step | Modules |
|---|---|
| A file becomes a `Table` | `formats`, through `delimited`, `grids` and `headers` |
| Each column gets a role, or a kind of field | `roles`, `kinds`, `inputs` |
| The columns are read | `values`, `image_paths`, `labels` |
| The rows become splits | `splits`, `ordering`, and `pixels` if each is an image |
"""
