"""The back end for Huawei Ascend NPUs, through MindSpore.

The graph becomes a MindSpore module, which worker processes (the ranks) run in the vendor's own
Python. `device=mindspore_cpu` runs the same path on a CPU, which is called the rehearsal.

Start with `target`, and then `program`.

- `source` writes the module, with each operator's form from `lowerings`, `compiled` or `attention`.
  `kernels` chooses among the forms, by trying `samples` on the card.
- `vendor`, `layout` and `rendezvous` find the cards and give each rank one. `ranks` runs the
  processes, `state` keeps the state on them, and `exchange` passes arrays between hosts.

May import `graph`, `sharding`, `hosts` and the shared modules of `devices`. Only `worker` imports
MindSpore, and never in this process.
"""
