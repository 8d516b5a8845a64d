"""The one place where settings become objects: a task, a network, an optimizer and batches.

`factories` makes each object, and `experiment` puts those of one experiment together. This package
may import `trained`, `training` and the layers below them.
"""
