"""Where a pure function runs: the `Target` protocol, and one implementation for each back end.

Start with `target`, which says what a back end promises, and `choose`, which opens one.

- `xla` is the back end for JAX's own devices, and `native` has its kernels for the CPU.
- `graph` translates a step for the others: `ascend`, `openvino` and the export to `onnx`.
- `replicas`, `sharding` and `hosts` spread a step over several devices and machines.
- `runtime` starts JAX, and `jaxprs` reads and rewrites its traces. Only `jax_internals` uses its
  private API.
- `agreement` and `operators` compare two devices.

May import `conf` and `ropeway`'s small shared modules, but neither `models` nor `pipelines`.
Vendors' libraries are imported only when they are needed.
"""
