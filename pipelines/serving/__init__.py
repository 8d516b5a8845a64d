"""The model that a training run leaves for MLflow to load and serve, without Ropeway.

`package` writes it. `loader`, `inputs` and the other modules in `portable` are copied into it.
"""
