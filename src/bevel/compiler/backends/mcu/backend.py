"""A microcontroller's passes, generators, memory plan and linker."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from bevel.artifact import budgets
from bevel.artifact.manifest import Manifest, StaticCall, StaticLayout
from bevel.compiler.backends.common.c.files import KernelSource
from bevel.compiler.backends.common.context import Context
from bevel.compiler.backends.common.gemm import as_gemm
from bevel.compiler.backends.common.generator import Generator
from bevel.compiler.backends.common.nest import Nest, normalize
from bevel.compiler.backends.mcu import source
from bevel.compiler.backends.mcu.fitting import lower_within
from bevel.compiler.backends.mcu.gemm import Im2colGenerator
from bevel.compiler.backends.mcu.maps import SmallMapGenerator
from bevel.compiler.backends.mcu.passes.boundaries import absorb_centring
from bevel.compiler.backends.mcu.passes.multipliers import take_top_words
from bevel.compiler.backends.mcu.refusals import require_fixed_shapes, require_static
from bevel.compiler.backends.mcu.storage import StaticStorage
from bevel.compiler.ir.graph import Graph, points_in
from bevel.compiler.ir.loops import Kernel, KernelModule
from bevel.compiler.ir.rewrite import estimate
from bevel.compiler.lowering.backend import Backend, Linked, Pass
from bevel.compiler.lowering.kernels import Chooser, Provider, afresh
from bevel.compiler.lowering.module import Lowered
from bevel.compiler.passes.bands import multiply_by_bands
from bevel.compiler.passes.blocks import settle_blocks
from bevel.compiler.passes.copies import coalesce_copies
from bevel.compiler.passes.dead_channels import remove_dead_channels
from bevel.compiler.passes.dead_code import remove_dead_code
from bevel.compiler.passes.encodings import narrow_to_bytes
from bevel.compiler.passes.fusion import fuse_elements_and_padding, fuse_rows
from bevel.compiler.passes.halves import widen_operands
from bevel.compiler.passes.layout import choose_layouts_without_copies
from bevel.compiler.passes.row_programs import fuse_after_row_programs, fuse_into_row_programs
from bevel.compiler.passes.sharing import share_weights
from bevel.support.progress import Progress
from bevel.toolchain import bare_metal
from bevel.toolchain.build import Build, Unit

_DEAREST_FLASH = 1e6


class McuBackend(Backend):
    storage = StaticStorage

    def passes(self) -> Iterator[Pass]:
        """As on a CPU. Here im2col takes rows from anywhere, so no GEMM is given a copy."""
        yield from (require_fixed_shapes, remove_dead_code, settle_blocks, absorb_centring)
        yield fuse_into_row_programs
        yield from (fuse_elements_and_padding, fuse_rows, self.remove_channels)
        if not self.target.isa.has_vectors:
            yield multiply_by_bands
        yield from (fuse_after_row_programs, share_weights)
        yield from (choose_layouts_without_copies, narrow_to_bytes, widen_operands)
        if not self.target.isa.has_vectors:
            yield take_top_words
        yield from (coalesce_copies, require_static)

    def remove_channels(self, graph: Graph) -> None:
        """Kernels take the bytes of a word together."""
        remove_dead_channels(graph, multiple=4)

    def generators(self, nest: Nest, context: Context) -> Iterator[Generator[Any]]:
        gemm = as_gemm(nest := normalize(nest.decoded(), context))
        is_fixed = gemm and points_in([*nest.axes, *gemm.k]).known
        yield (
            Im2colGenerator(gemm, context)
            if gemm and is_fixed
            else SmallMapGenerator(nest, context)
        )

    def lower_to_fit(
        self, graph: Graph, context: Context, choose: Chooser, provide: Provider = afresh
    ) -> Lowered:
        """Nothing is provided: the memory plan reads each kernel's loops, and may start again."""
        lower = functools.partial(self.lower, choose=choose)
        return lower_within(self.options.budget.ram, lower, graph, context)

    def kernel_source(self, kernel: Kernel) -> KernelSource:
        return source.kernel_source(kernel)

    def entry_unit(self, module: KernelModule) -> Unit:
        return Unit("entry", source.entry_source(module), flags=("-Os",))

    def link(self, build: Build, lowered: Lowered, progress: Progress) -> Linked:
        """One relocatable object."""
        code = build.link(("-r",), progress=progress)
        return Linked(code, _layout(lowered, bare_metal.footprint(code, source.ENTRY, self.target)))

    def context_to_retry(self, context: Context, manifest: Manifest) -> Context | None:
        """Where flash is short, it tries again for the least code."""
        layout, flash = manifest.static, self.options.budget.flash
        is_near = layout and flash and layout.weights_bytes // 2 < flash < layout.flash_bytes
        return replace(context, cycles_for_flash=_DEAREST_FLASH) if is_near else None

    def require_fit(self, manifest: Manifest) -> None:
        advice = budgets.advice_on_ram(manifest)
        budgets.require_fit(manifest, self.options.budget, "for it", advice)


def _layout(lowered: Lowered, footprint: bare_metal.Footprint) -> StaticLayout:
    graph, storage = lowered.graph, lowered.storage
    assert isinstance(storage, StaticStorage)
    inputs, outputs = (
        tuple(int(storage.address(one).offset) for one in side.values())
        for side in (graph.inputs, graph.outputs)
    )
    calls = (
        StaticCall(
            ram_bytes=in_use,
            weights_bytes=sum(map(storage.weights.bytes_of, call.operands)),
            traffic_bytes=estimate(call.traffic * call.rounds, {}, otherwise=0),
        )
        for call, in_use in zip(lowered.calls, storage.bytes_in_use(), strict=True)
    )
    return StaticLayout(
        input_offsets=inputs,
        output_offsets=outputs,
        weights_bytes=storage.weights.size,
        calls=tuple(calls),
        is_float=storage.weights.is_mostly_float,
        is_calibrated=graph.is_calibrated,
        **footprint._asdict(),
    )
