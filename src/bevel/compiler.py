"""The stages of the compiler, in order."""

from __future__ import annotations

import os
from dataclasses import replace

from bevel import codegen, targets
from bevel.artifact import Artifact, Manifest, budgets
from bevel.artifact.manifest import RecordUse
from bevel.artifact.memory import allocate
from bevel.artifact.shapes import Shapes, checked
from bevel.codegen import static
from bevel.dump import Dump
from bevel.frontends.models import import_model
from bevel.ir.graph import Graph
from bevel.ir.loops import Module
from bevel.ir.types import Array
from bevel.ir.verify import verify_graph, verify_module
from bevel.kernels import by_cost
from bevel.kernels.generator import Context
from bevel.lowering import Lowered, refusals
from bevel.lowering.description import describe
from bevel.lowering.fitting import lower_to_fit
from bevel.lowering.recorded import RecordedChoices
from bevel.passes import passes_for
from bevel.progress import Progress, silent
from bevel.records import Records
from bevel.targets.host import thread_count
from bevel.toolchain import Unit, bare_metal, build_library

_DEAREST_FLASH = 1e6


def compile_model(
    model: object,
    target: str | targets.Target = "host",
    shapes: Shapes | None = None,
    typical_shapes: Shapes | None = None,
    *,
    records: Records | None = None,
    threads: int | None = None,
    dump: str | os.PathLike[str] | None = None,
    progress: Progress = silent,
    precision: str | None = None,
) -> Artifact:
    machine, dumps = targets.resolve(target), Dump(dump)
    machine = machine if precision is None else targets.with_precision(machine, precision)
    graph = optimised_graph(model, machine, shapes, typical_shapes, dumps, progress)
    recorded = records and RecordedChoices(records, graph, machine, thread_count(threads))
    return lowered_model(graph, machine, recorded or None, dumps, progress)[1]


def lowered_model(
    graph: Graph,
    target: targets.Target,
    recorded: RecordedChoices | None,
    dumps: Dump,
    progress: Progress,
) -> tuple[Lowered, Artifact]:
    """Within the target's budgets. Where flash is short, it tries again for the least code."""
    usual = Context(target, graph.dimensions)
    for context in usual, replace(usual, cycles_for_flash=_DEAREST_FLASH):
        progress("generating", 0, 1)
        lowered = lower_to_fit(graph, context, recorded or by_cost)
        artifact = build_artifact(lowered, dumps, progress, recorded.use() if recorded else None)
        layout, flash = artifact._manifest.static, target.flash
        if (
            not layout
            or flash is None
            or not layout.weights_bytes // 2 < flash < layout.flash_bytes
        ):
            break
    require_budgets(artifact._manifest, target)
    return lowered, artifact


def optimised_graph(
    model: object,
    target: targets.Target,
    shapes: Shapes | None,
    typical_shapes: Shapes | None,
    dumps: Dump,
    progress: Progress,
    is_exported: bool = False,
) -> Graph:
    progress("reading", 0, 1)
    graph = import_model(model, checked(shapes), checked(typical_shapes))
    dumps.graph("imported", graph)
    verify_graph(graph)
    if is_exported and not target.is_bare_metal:
        refusals.require_planned_outputs(graph)
    _optimise(graph, target, dumps, progress)
    return graph


def require_compilable(graph: Graph, target: targets.Target, is_exported: bool = False) -> None:
    """The refusals of `optimised_graph`, for long work that precedes it. It changes the graph."""
    if target.is_bare_metal:
        _optimise(graph, target, Dump(None), silent)
    elif is_exported:
        refusals.require_planned_outputs(graph)


def _optimise(graph: Graph, target: targets.Target, dumps: Dump, progress: Progress) -> None:
    if target.is_bare_metal:
        refusals.require_fixed_shapes(graph)
    passes = list(passes_for(target))
    for done, run_pass in enumerate(passes):
        progress("optimising", done, len(passes))
        run_pass(graph)
        dumps.graph(run_pass.__name__, graph)
        verify_graph(graph)
    if target.is_bare_metal:
        refusals.require_static(graph)


def build_artifact(
    lowered: Lowered,
    dumps: Dump,
    progress: Progress,
    records: RecordUse | None = None,
    weights: Array | None = None,
) -> Artifact:
    """`weights` are given where they have been packed before."""
    graph, target = lowered.graph, lowered.context.target
    dumps.loops(lowered.module)
    verify_module(lowered.module)
    units = _units(lowered.module, target)
    dumps.sources(units)
    if target.is_bare_metal:
        code = bare_metal.build_object(units, target, progress)
        footprint = bare_metal.footprint(code, static.ENTRY, target)
    else:
        code, footprint = build_library(units, target, progress=progress), None
    progress("packing weights", 0, 1)
    manifest = describe(graph, lowered, target, footprint, records)
    return Artifact(manifest, code, packed_weights(lowered) if weights is None else weights)


def _units(module: Module, target: targets.Target) -> list[Unit]:
    printer = static if target.is_bare_metal else codegen
    units = [Unit(kernel.name, printer.kernel_source(kernel)) for kernel in module.kernels]
    # The entry points only launch kernels, and optimising thousands of launches takes long.
    level = "-Os" if target.is_bare_metal else "-O0"
    return [*units, Unit("entry", printer.entry_source(module), flags=(level,))]


def packed_weights(lowered: Lowered) -> Array:
    weights = allocate(lowered.storage.weights.size, "packing the weights")
    lowered.storage.weights.write(weights)
    return weights


def require_budgets(manifest: Manifest, target: targets.Target) -> None:
    if manifest.static:
        advice = budgets.advice_on_ram(manifest)
        reserved = target.reserved_ram, target.reserved_flash
        budgets.require_fit(manifest, target.ram, target.flash, "for it", advice, *reserved)
