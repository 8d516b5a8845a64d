"""Many jobs under one parent run, each sent to a worker process by a launcher.

May import the runner and tracking. The process that leads a sweep never starts JAX.
"""
