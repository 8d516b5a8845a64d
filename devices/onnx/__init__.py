"""A forward pass as an ONNX file: a third table of lowerings from the neutral graph."""

import importlib.util

from ropeway.errors import missing_extra

if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
    raise missing_extra("Export to ONNX", "onnx")
