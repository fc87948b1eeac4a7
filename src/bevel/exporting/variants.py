"""The model, lowered once for each feature set."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bevel import compiler
from bevel.artifact import Manifest
from bevel.dump import Dump
from bevel.ir.loops import Module
from bevel.ir.verify import verify_module
from bevel.kernels import by_cost
from bevel.kernels.generator import Context
from bevel.lowering.description import describe
from bevel.lowering.fitting import lower_to_fit
from bevel.lowering.recorded import RecordedChoices
from bevel.progress import Progress
from bevel.records import Records
from bevel.targets import Target
from bevel.targets.host import thread_count


@dataclass(frozen=True)
class Variant:
    target: Target
    module: Module
    manifest: Manifest
    weights: bytes

    @property
    def name(self) -> str:
        """Its target's, as part of a name in C."""
        return re.sub(r"\W", "_", self.target.name)


def variants_of(
    model: object,
    targets: Sequence[Target],
    sizes: dict[str, Any],
    records: Records | None,
    threads: int | None,
    progress: Progress,
) -> list[Variant]:
    count = thread_count(threads)
    return [_variant(model, target, sizes, records, count, progress) for target in targets]


def _variant(
    model: object,
    target: Target,
    sizes: dict[str, Any],
    records: Records | None,
    threads: int,
    progress: Progress,
) -> Variant:
    dumps = Dump(None)
    graph = compiler.optimised_graph(
        model, target, **sizes, dumps=dumps, progress=progress, is_exported=True
    )
    recorded = RecordedChoices(records, graph, target, threads) if records else None
    if target.is_bare_metal:  # Only machine code shows whether it keeps its budget for flash.
        lowered, artifact = compiler.lowered_model(graph, target, recorded, dumps, progress)
        return Variant(target, lowered.module, artifact._manifest, artifact._weights.tobytes())
    progress("generating", 0, 1)
    lowered = lower_to_fit(graph, Context(target, graph.dimensions), recorded or by_cost)
    verify_module(lowered.module)
    manifest = describe(graph, lowered, target, records=recorded.use() if recorded else None)
    return Variant(target, lowered.module, manifest, compiler.packed_weights(lowered).tobytes())
