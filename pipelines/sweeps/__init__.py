"""Sweeps: many jobs under one parent run, each sent to a worker process by a launcher.

May import `scheduling` and the layers below it, but neither `comparison` nor `cli`. The process
that leads a sweep never starts JAX.
"""
