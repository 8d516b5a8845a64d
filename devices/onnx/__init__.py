"""The export of a forward pass to an ONNX file, through the neutral graph.

Start with `model`. May import `graph` and the shared modules of `devices`. Importing it raises
`UserError` unless the `onnx` extra is installed.
"""

import importlib.util

from ropeway.errors import missing_extra

if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
    raise missing_extra("Export to ONNX", "onnx")
