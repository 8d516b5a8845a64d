"""The one scheduler: it turns a command into a graph of jobs, decides what must run, and runs it.

A single run, a pipeline, a sweep and a sweep of pipelines differ only in the graph's shape. Start
with `command`. May import `stages` and the layers below it, but neither `comparison` nor `cli`.
The process that leads workers never starts JAX.
"""
