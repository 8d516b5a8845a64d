"""What the fork server of a command's workers imports once for all of them.

These are libraries only, so each worker reads Ropeway's code and the user's as they are by then.
None of them may start JAX's back end or a thread.
"""

import importlib

from ropeway.interpreter import collect_garbage_rarely

LIBRARIES = """
hydra.utils pydantic.main rich.progress jax flax.nnx optax orbax.checkpoint
matplotlib.figure matplotlib.backends.backend_agg
"""

collect_garbage_rarely()
for name in LIBRARIES.split():
    importlib.import_module(name)
