"""ONNX Runtime, without its telemetry.

Its official builds report to Microsoft, and keep an identifier of the device, unless a variable is
set before they are loaded. Torch's exporter may load it too, so `import batchers` sets the
variable, and the workers inherit it. A user who wants the telemetry sets it to 0.
"""

import os
from typing import Any

_SWITCH = "ORT_DISABLE_TELEMETRY"
os.environ.setdefault(_SWITCH, "1")


def load() -> Any:
    """The `onnxruntime` module, which only compiled agents need."""
    import onnxruntime

    if os.environ.get(_SWITCH) != "0":
        onnxruntime.disable_telemetry_events()  # on Windows, and where it was loaded before us
    return onnxruntime
