"""Imports ONNX Runtime with its telemetry turned off.

Its official builds report to Microsoft and store a device identifier, unless an environment
variable is set before they are loaded. Torch's exporter may also load ONNX Runtime, so `import
batchers` sets the variable, and the workers inherit it. To keep the telemetry, set it to 0.
"""

import os
from collections.abc import Mapping
from typing import Any

_TELEMETRY_VARIABLE = "ORT_DISABLE_TELEMETRY"
os.environ.setdefault(_TELEMETRY_VARIABLE, "1")


def load() -> Any:
    """The `onnxruntime` module, which only compiled agents need."""
    import onnxruntime

    if os.environ.get(_TELEMETRY_VARIABLE) != "0":
        # This is needed on Windows, and if ONNX Runtime was imported before the variable was set.
        onnxruntime.disable_telemetry_events()
    return onnxruntime


def open_session(model: bytes, n_threads: int = 1, constants: Mapping[str, Any] = {}) -> Any:
    """A session for `model` on the CPU. `constants` are its external initializers, by name."""
    ort = load()
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = n_threads, 1
    options.log_severity_level = 4  # errors are raised, so it need not print them as well
    options.add_external_initializers(list(constants), list(constants.values()))
    return ort.InferenceSession(model, options, ["CPUExecutionProvider"])
