"""The training core: the state, the pure step and the loop, with evaluation beside them.

Read `state`, `step` and `loop`, in that order. They use these words:

- A *target* is an open device. It compiles a step into a *program*, which keeps the state there.
- A *chunk* is several consecutive steps, which a program takes in one call.
- A step's *batch* is global. It is divided into *microbatches*, which run one after the other, and
  each microbatch is divided among the data-parallel *replicas*.
- A *piece* is one replica's slice of one microbatch. In shapes, `rows` is the size of a piece.
- An *entry* is a named value from `Task.losses`, such as "loss". Its value is the sum of the means
  of its *terms*, and most entries have one term.

The core is handed plain objects: a network, a task, an Optax transformation and batches. It
imports no config, MLflow or terminal code, so it also works from a notebook.
"""
