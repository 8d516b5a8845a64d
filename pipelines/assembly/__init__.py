"""The one place where settings become objects: a task, a network, an optimizer and batches.

Read `experiment` first. Its `Assembly` holds the objects that are the same on every device, which
`examples`, `factories`, `start` and `teaching` make. `programs` then loads an assembly on a target,
with the help of `batching`, `steps`, `division` and `footprint`.

May import `trained`, `tracking`, `training` and the layers below them.
"""
