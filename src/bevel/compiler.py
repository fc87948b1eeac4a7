"""The stages of the compiler, in order."""

from __future__ import annotations

import os

from bevel import codegen, targets
from bevel.artifact import Artifact
from bevel.artifact.memory import allocate
from bevel.artifact.shapes import Shapes, checked
from bevel.dump import Dump
from bevel.frontends.onnx import import_model, read_model
from bevel.ir.verify import verify_graph, verify_module
from bevel.kernels.generator import Context
from bevel.lowering import lower
from bevel.lowering.description import describe
from bevel.passes import PASSES
from bevel.progress import Progress, silent
from bevel.toolchain import Unit, build_library


def compile_model(
    model: object,
    target: str | targets.Target = "host",
    shapes: Shapes | None = None,
    typical_shapes: Shapes | None = None,
    *,
    dump: str | os.PathLike[str] | None = None,
    progress: Progress = silent,
) -> Artifact:
    machine, dumps = targets.resolve(target), Dump(dump)

    progress("reading", 0, 1)
    graph = import_model(read_model(model), checked(shapes), checked(typical_shapes))
    dumps.graph("imported", graph)
    verify_graph(graph)

    for done, run_pass in enumerate(PASSES):
        progress("optimising", done, len(PASSES))
        run_pass(graph)
        dumps.graph(run_pass.__name__, graph)
        verify_graph(graph)

    progress("generating", 0, 1)
    lowered = lower(graph, Context(machine, graph.dimensions))
    dumps.loops(lowered.module)
    verify_module(lowered.module)

    weights = allocate(lowered.weights.size, "packing the weights")
    units = [Unit(kernel.name, codegen.kernel_source(kernel)) for kernel in lowered.module.kernels]
    # The entry points only launch kernels, and optimising thousands of launches takes long.
    units.append(Unit("entry", codegen.entry_source(lowered.module), flags=("-O0",)))
    dumps.sources(units)
    code = build_library(units, machine, progress=progress)

    progress("packing weights", 0, 1)
    lowered.weights.write(weights)
    return Artifact(describe(graph, lowered, machine), code, weights)
