"""Reads a checkpoint up to format 5, which was Orbax's, and upgrades it."""

import logging
from pathlib import Path
from typing import Any


def from_orbax(folder: Path, no_base: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns an unpacked checkpoint's arrays and position. `no_base` is the hash of no base."""
    import jax
    from orbax import checkpoint as ocp

    logging.getLogger("absl").setLevel(logging.CRITICAL)
    # By default, Orbax would wait for all of a job's hosts.
    process = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=process, active_processes={process})
    registry = ocp.handlers.create_default_handler_registry(
        arrays=ocp.PyTreeCheckpointHandler(multiprocessing_options=alone),
        position=ocp.JsonCheckpointHandler(multiprocessing_options=alone),
    )
    handler = ocp.CompositeCheckpointHandler(
        composite_options=ocp.CompositeOptions(multiprocessing_options=alone),
        handler_registry=registry,
    )
    items = ocp.args.Composite(arrays=ocp.args.PyTreeRestore(), position=ocp.args.JsonRestore())
    stored = ocp.Checkpointer(handler, multiprocessing_options=alone).restore(folder, items)
    # Format 1 stored zeros for the gradients of microbatches.
    arrays = {k: x for k, x in stored.arrays.items() if not k.startswith("state.gradients.")}
    added = {"validated": stored.position["step"], "base": no_base, "axes": {}, "plateau": {}}
    return arrays, added | dict(stored.position)
