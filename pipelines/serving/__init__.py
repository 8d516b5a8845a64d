"""The model that a training run leaves for MLflow to load and serve, without Ropeway.

`package` writes it. `loader` is copied into it, and so imports nothing of Ropeway's but `pictures`.
"""
