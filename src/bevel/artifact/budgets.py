"""Whether a model for a microcontroller fits, and what to say if it does not."""

from __future__ import annotations

import math

from bevel.artifact.manifest import Manifest
from bevel.errors import OutOfMemoryError
from bevel.report import wording
from bevel.support.text import short_name
from bevel.targets import Budget


def require_fit(manifest: Manifest, budget: Budget, place: str, advice: str) -> None:
    """`place` completes "there are 1,000 ...". `advice` is on RAM: the arena and the state."""
    layout, ram, flash = manifest.static, budget.ram, budget.flash
    assert layout
    problems = []
    if ram is not None and (needed := ram_bytes(manifest)) > ram:
        problems.append(
            f"the model needs {needed:,} bytes of RAM, and there are {ram:,} {place}"
            f"{_set_aside(budget.reserved_ram, 'the stack and the agent')}. "
            f"{_peak(manifest)}{advice}"
        )
    if flash is not None and layout.flash_bytes > flash:
        problems.append(
            f"the model needs {layout.flash_bytes:,} bytes of flash, and there are {flash:,} "
            f"{place}{_set_aside(budget.reserved_flash, 'the agent')}. {_heaviest(manifest)}"
        )
    if problems:
        raise OutOfMemoryError(" Also, ".join(problems))


def ram_bytes(manifest: Manifest) -> int:
    return manifest.typical_arena_bytes + manifest.state_bytes


def layer_name(manifest: Manifest, call: int) -> str:
    nodes = [manifest.nodes[at] for at in manifest.kernels[call].nodes]
    pairs = wording.main_first((one.operator, one.name) for one in nodes)
    named = (f"the {operator} node {short_name(name)!r}" for operator, name in pairs)
    return next(named, "a copy")


def _set_aside(count: int, purpose: str) -> str:
    return f", after the board sets {count:,} aside for {purpose}" * bool(count)


def _peak(manifest: Manifest) -> str:
    assert manifest.static
    if not (calls := manifest.static.calls):
        return ""
    peak = max(range(len(calls)), key=lambda at: calls[at].ram_bytes)
    return f"The peak is at {layer_name(manifest, peak)}, with {calls[peak].ram_bytes:,} in use. "


def _heaviest(manifest: Manifest) -> str:
    layout = manifest.static
    assert layout
    text = f"Of those, {layout.weights_bytes:,} are weights and {layout.code_bytes:,} are code. "
    if layout.calls:
        at = max(range(len(layout.calls)), key=lambda at: layout.calls[at].weights_bytes)
        most = layout.calls[at].weights_bytes
        text += f"The most weights, {most:,} bytes, are those of {layer_name(manifest, at)}. "
    return f"{text}{_advice_on_model(manifest, 'fewer or narrower layers')}"


def advice_on_ram(manifest: Manifest) -> str:
    """Quantizing leaves inputs and outputs as they are, unless it is asked not to."""
    assert manifest.static
    floats = (one for one in (*manifest.inputs, *manifest.outputs) if one.type == "float32")
    largest = max((4 * math.prod(map(int, one.shape)) for one in floats), default=0)
    if 2 * largest > ram_bytes(manifest):
        remedy = (
            "Add --integer-io"
            if manifest.static.is_calibrated
            else "Quantize the float model to int8 with --calibrate and --integer-io"
        )
        return (
            f"An input or output of floats takes {largest:,}. {remedy}, which makes it a quarter."
        )
    return _advice_on_model(manifest, "a smaller input or narrower layers there")


def _advice_on_model(manifest: Manifest, smaller: str) -> str:
    assert manifest.static
    if not manifest.static.is_float:
        return f"Use {smaller}, or a larger chip."
    if manifest.static.is_calibrated:
        return f"Most weights were left in float. Keep fewer layers in float, or use {smaller}."
    return "Quantize it to int8 with --calibrate, which needs about a quarter."
