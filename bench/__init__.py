"""Bevel's figures. `python -m bench --help` lists them; docs/performance.md gives the method."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy's idle threads must not take a core from anyone.
