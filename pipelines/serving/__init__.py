"""The model that a training run leaves for MLflow to load and serve, without Ropeway.

`package` writes the model's folder. `portable` lists the modules that are copied into it, such as
`loader` and `inputs`.
"""
