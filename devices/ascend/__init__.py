"""The back end for Huawei Ascend NPUs, through MindSpore.

The graph becomes a MindSpore module, which worker processes (the ranks) run in the vendor's own
Python. `device=mindspore_cpu` runs the same path on a CPU, which is called the rehearsal.

May import `graph`, `hosts` and the shared modules of `devices`. Only `worker` imports MindSpore,
and never in this process.
"""
