"""Builds the shared library from the exported sources, with no SDK."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from bevel.exporting.variants import ExportVariant
from bevel.support.progress import Progress
from bevel.targets import portable
from bevel.targets.platforms import platforms_of
from bevel.toolchain import Unit
from bevel.toolchain.build import link
from bevel.toolchain.native import kernel_header_flags, stand_ins


def build(
    prefix: str, variants: Sequence[ExportVariant], files: Mapping[str, bytes], progress: Progress
) -> dict[str, bytes]:
    first = variants[0].target
    platform = next(
        one for one in platforms_of(first.architecture) if one.system == first.system.name
    )
    target = portable.baseline(platform.plainest_target)

    def unit(name: str, flags: Sequence[str], ending: str | None = None) -> Unit:
        included = {one: files[one] for one in files if ending and one.endswith(ending)}
        return Unit(name, files[f"{name}.c"].decode(), ("-O2", *flags), included)

    units = [
        unit(prefix, kernel_header_flags(target), ".h"),
        *(unit(f"{prefix}_{variant.name}", variant.target.isa.flags) for variant in variants),
        unit(f"{prefix}_weights", (), ".bin"),
    ]
    name = f"lib{prefix}.so"
    flags = ("-shared", "-soname", name, "-z", "defs", "--exclude-libs=ALL")
    return {name: link(units, target, flags, stand_ins(platform), progress)}
