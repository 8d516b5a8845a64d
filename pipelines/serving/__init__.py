"""The model that a training run leaves for MLflow to load and serve, without Ropeway.

Start with `package`, which writes the model's folder. There are two flavours of it:

| For a model that | It is described by | And run by |
|---|---|---|
| Predicts | `predictions` | `loader`, with `inputs` |
| Writes text | `text` | `text_loader` |

`runtime` copies the last column and the fields into the folder, so those modules import nothing
else of Ropeway's. The others may import `trained` and all that it may. `replay` uses a served
program in place of its model's code.
"""
