"""The only import of ONNX Runtime, whose official builds send telemetry by default."""

from __future__ import annotations

import os
from typing import Any


def import_onnxruntime() -> Any:
    """Only this variable keeps its uploader from starting, and only if it is set beforehand.

    `disable_telemetry_events` comes too late for the first event and the device's identifier.
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    return onnxruntime
