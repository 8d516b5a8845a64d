"""The recording of runs, and the reading of stored ones.

A run appends to a journal in its own folder, and a second process delivers that to MLflow. This is
the only package that may import MLflow, which it does only when needed. It may import `conf` and
the small modules of `pipelines`, and knows nothing of training or devices.
"""
