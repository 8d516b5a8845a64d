"""The model that a training run leaves for MLflow to load and serve, without Ropeway.

`package` writes it. `loader` and `inputs` are copied into it, with the modules that `portable` lists.
"""
