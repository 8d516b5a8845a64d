"""Huawei Ascend NPUs, and their rehearsal on a CPU, through MindSpore.

The graph becomes a MindSpore module, which worker processes run in the vendor's own Python.
This process never imports MindSpore.
"""
