"""The back end for JAX's own devices: CPUs, GPUs and TPUs.

Start with `target`, which opens them, and `program`, which runs a step on them.

May import `native`, `graph`, `sharding`, `hosts` and the shared modules of `devices`.
"""

from ropeway.devices.xla.target import auto, cpu, gpu, interpreter, stand_in, tpu

__all__ = ["auto", "cpu", "gpu", "interpreter", "stand_in", "tpu"]
