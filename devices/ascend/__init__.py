"""The back end for Huawei Ascend NPUs, and for their rehearsal on a CPU, through MindSpore.

The graph becomes a MindSpore module, which worker processes run in the vendor's own Python. May
import `graph`, `hosts` and the shared modules of `devices`. Only `worker` imports MindSpore, and
never in this process.
"""
