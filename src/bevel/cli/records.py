"""What commands report, as plain values for `--json`. Measurements have records of their own."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict

from bevel.artifact import Artifact, Manifest
from bevel.artifact.budgets import ram_bytes
from bevel.artifact.file import FORMAT_VERSION
from bevel.report import Record
from bevel.results import Comparison, Difference
from bevel.runtime.presentation import presented
from bevel.support.types import Array

_PREVIEWED = 5


def of_artifact(artifact: Artifact) -> Record:
    manifest = artifact.manifest
    working = manifest.typical_arena_bytes + manifest.typical_boundary_bytes + manifest.state_bytes
    return {
        "target": manifest.system.target,
        "features": manifest.system.features,
        "inputs": [asdict(info) for info in manifest.inputs],
        "outputs": [asdict(info) for info in manifest.outputs],
        "forms": {
            name: asdict(form)
            for name, form in (manifest.input_forms | manifest.output_forms).items()
        },
        "open_dimensions": manifest.open_dimensions,
        "operators": dict(Counter(node.operator for node in manifest.nodes).most_common()),
        "operations": sum(call.typical_operations for call in manifest.kernels),
        "kernel_calls": len(manifest.kernels),
        "kernels": len({call.function for call in manifest.kernels}),
        "code_bytes": len(artifact.code),
        "weights_bytes": artifact.weights.size,
        "arena_bytes": manifest.typical_arena_bytes,
        "ram_bytes": working,
        "flash_bytes": len(artifact.code) + artifact.weights.size,
        "stack_bytes": None,
        "memory_by_layer": [],
        **_of_static(manifest),
        "records": manifest.records and manifest.records.model_dump(),
        "versions": {
            "compiler": manifest.compiler_version,
            "format": FORMAT_VERSION,
            "interface": manifest.interface_version,
        },
    }


def _of_static(manifest: Manifest) -> Record:
    """What differs for a microcontroller."""
    if not (layout := manifest.static):
        return {}
    layers = [
        {
            "nodes": [manifest.nodes[at].name for at in kernel.nodes],
            "operators": [manifest.nodes[at].operator for at in kernel.nodes],
            "shape": kernel.shape,
            "ram_bytes": call.ram_bytes + manifest.state_bytes,
            "weights_bytes": call.weights_bytes,
        }
        for kernel, call in zip(manifest.kernels, layout.calls, strict=True)
    ]
    return {
        "code_bytes": layout.code_bytes,
        "ram_bytes": ram_bytes(manifest),
        "flash_bytes": layout.flash_bytes,
        "stack_bytes": layout.stack_bytes,
        "memory_by_layer": layers,
    }


def of_outputs(outputs: Mapping[str, Array], manifest: Manifest) -> Record:
    """Strings are shown as such. Maps are shown as the matrix that a file gets."""
    strings = {name: one for name, one in manifest.output_forms.items() if one.kind == "strings"}
    return {
        "outputs": [
            {
                "name": name,
                "type": "string" if name in strings else array.dtype.name,
                "shape": array.shape,
                "first": [_finite(value) for value in array.flat[:_PREVIEWED].tolist()],
            }
            for name, array in presented(strings, outputs).items()
        ]
    }


def of_comparison(comparison: Comparison) -> Record:
    def difference(one: Difference) -> Record:
        return {**asdict(one), "error": _finite(one.error)}

    first = comparison.first_difference
    return {
        "passed": comparison.passed,
        "reference": comparison.reference,
        "tolerance": comparison.tolerance,
        "shapes": comparison.shapes,
        "outputs": [difference(output) for output in comparison.outputs],
        "first_difference": difference(first) if first else None,
    }


def _finite(value: float | str) -> float | str:
    """JSON has no infinity or NaN, so those become "inf", "-inf" and "nan"."""
    return value if isinstance(value, str) or math.isfinite(value) else str(value)
