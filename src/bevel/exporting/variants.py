"""The model, lowered once for each feature set."""

from __future__ import annotations

import re
from dataclasses import dataclass

from bevel.artifact import Manifest
from bevel.compiler.ir.graph import Graph
from bevel.compiler.ir.loops import KernelModule
from bevel.compiler.lowering.description import describe
from bevel.compiler.pipeline import Pipeline
from bevel.errors import UnsupportedError
from bevel.options import CompileOptions
from bevel.support.progress import Progress
from bevel.targets import Target


@dataclass(frozen=True)
class ExportVariant:
    target: Target
    module: KernelModule
    manifest: Manifest
    weights: bytes

    @property
    def name(self) -> str:
        """Its target's, as part of a name in C."""
        return re.sub(r"\W", "_", self.target.name)


def variant_of(model: object, options: CompileOptions, progress: Progress) -> ExportVariant:
    pipeline = Pipeline(options, progress)
    require_planned_outputs(graph := pipeline.optimize(model))
    if options.target.is_bare_metal:  # Only machine code shows whether it fits in flash.
        lowered, artifact = pipeline.compile(graph)
        manifest, weights = artifact.manifest, artifact.weights
    else:
        lowered, use = pipeline.lower(graph)
        manifest, weights = describe(lowered, use), pipeline.pack(lowered)
    return ExportVariant(options.target, lowered.module, manifest, weights.tobytes())


def require_planned_outputs(graph: Graph) -> None:
    for name, output in graph.outputs.items():
        if not graph.is_planned(*output.shape):
            raise UnsupportedError(
                f"the size of the output {name!r} depends on data, and an exported model "
                "writes into the caller's buffers. Cut the model before the node that decides "
                "that size, or run it with bevel.load."
            )
