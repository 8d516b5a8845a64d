"""The model that a training run leaves for MLflow to load and serve, without Ropeway.

`package` writes the model's folder. `runtime` copies the fields and the loaders into it.
"""
