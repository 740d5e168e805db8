"""Writing a model as an ONNX graph, and opening such an export again."""

import importlib.util
import os

from mlm.errors import UserError

# ONNX Runtime's wheels report their use to Microsoft unless this is set before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

for _package in ("onnx", "onnxruntime"):
    if not importlib.util.find_spec(_package):
        raise UserError(f"ONNX models need the package {_package}; run `pip install {_package}`.")
