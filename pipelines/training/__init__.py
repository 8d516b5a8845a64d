"""The training core: the state, the pure step and the loop, with evaluation beside them.

It is handed plain objects: a network, a task, an Optax transformation and batches. It imports no
config, MLflow or terminal code, so it also works from a notebook.
"""
