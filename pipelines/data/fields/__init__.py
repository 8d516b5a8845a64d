"""The kinds of input and label, a module for each, and the schema that joins them.

Start with `field`, which says what a kind must do, and then read `schema`.

| Role | Kinds |
|---|---|
| `Column`, a cell of a table | `number`, `boolean`, `category`, `date` |
| `Input`, what a model reads | `array`, `image`, `text`, `window`, and `row` for plain columns |
| `Label`, what it predicts | `amounts`, `classes`, `mask`, `tokens` |

The other modules are what those kinds work with:

| For | Modules |
|---|---|
| All inputs | `values` on the host, and `preprocessing` on the device |
| Tables | `table` and its `cells`, `frames` to make one in Python, and `layout` to find columns |
| Images and masks | `pictures`, `resizing`, `mask_values`, `mask_classes` |
| Texts | `tokenizer`, `vocabulary` |
| Language models | `messages`, `chat`, `sampling` |

Served and exported models carry an unchanged copy of this package. It therefore imports nothing
else of Ropeway's, uses relative imports, and raises `Misfit` where other code raises `UserError`.
JAX, PyArrow and the tokenizers' libraries are imported only when they are needed.

A *gap* is a missing value, such as an empty cell or NA. A *stray* is a cell that is not of its
column's kind, such as a word among numbers.
"""
