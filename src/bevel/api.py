"""The public functions that need the compiler. They import it when called, so `load` never does."""

from __future__ import annotations

import os
from contextlib import ExitStack
from typing import Any

from bevel.artifact import Artifact
from bevel.artifact.shapes import Shapes
from bevel.comparison import DEFAULT_TOLERANCE, Comparison
from bevel.devices import Device, connect


def compile(
    model: object,
    *,
    target: str = "host",
    shapes: Shapes | None = None,
    typical_shapes: Shapes | None = None,
    threads: int | None = None,
    dump: str | os.PathLike[str] | None = None,
) -> Artifact:
    """Compiles an ONNX model to native code.

    `model` is a path, `hf:OWNER/REPO/FILE[@REVISION]`, bytes, an `onnx.ModelProto`, or what
    `torch.onnx.export` returns. `shapes` fixes open dimensions, by the name of an input or of a
    dimension; the others stay open. `typical_shapes` and `threads` are hints that bind nothing.
    `dump` is a folder to write each stage's result to.
    """
    from bevel.reuse import compile_or_reuse

    return compile_or_reuse(
        model,
        target=target,
        shapes=shapes,
        typical_shapes=typical_shapes,
        threads=threads,
        dump=dump,
    )


def check(
    model: object,
    inputs: Any = None,
    *,
    target: str | None = None,
    shapes: Shapes | None = None,
    typical_shapes: Shapes | None = None,
    threads: int | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    device: Device | str | None = None,
) -> Comparison:
    """Compares a compiled model with ONNX Runtime, and finds the first layer that differs.

    Without `inputs`, it makes up valid ones. `tolerance` is a share of an output's largest value.
    With a `device`, the model runs there, and is compiled for it unless a `target` is given.
    """
    from bevel.checking import check_model

    with ExitStack() as cleanup:
        if device is not None and not isinstance(device, Device):
            device = cleanup.enter_context(connect(device))
        if target is None:
            target = device.target if device else "host"
        options = {"target": target, "shapes": shapes, "typical_shapes": typical_shapes}
        return check_model(model, lambda _: inputs, options, threads, tolerance, device)
