"""Finds the workloads that tuning records of version 1 are for.

Their own key is a hash of the printed expression. Where that still matches, it settles the matter.
Elsewhere they go by the source nodes that they name.
"""

from __future__ import annotations

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from bevel.artifact.tuning_records import Record
from bevel.compiler.backends.common.nest import GroupNest
from bevel.compiler.backends.common.workloads import Workload
from bevel.compiler.ir.encodings import is_widened
from bevel.compiler.ir.expression import Variable, find_all, symbols_in
from bevel.compiler.ir.graph import Origin
from bevel.compiler.lowering.steps import LoweredCall

_NODES_NAMED = 3


class _Layer(NamedTuple):
    workload: Workload
    about: str


def about(origins: Iterable[Origin], most: int | None = _NODES_NAMED) -> str:
    """As a record names its source nodes."""
    return ", ".join(f"{origin.operator} {origin.name}" for origin in sorted(origins)[:most])


def is_old(record: Record, target: str) -> bool:
    return record.version == 1 and record.machine.target == target


def migrated(records: Sequence[Record], calls: Sequence[LoweredCall], target: str) -> list[Record]:
    """With today's keys. A record whose layer is not there stays as it is."""
    workloads = workloads_by_old_key(records, calls, target)
    return [
        one.model_copy(update={"workload": workloads[one.workload].key})
        if one.workload in workloads
        else one
        for one in records
    ]


def workloads_by_old_key(
    records: Sequence[Record], calls: Sequence[LoweredCall], target: str
) -> dict[str, Workload]:
    """`calls` are of the default build."""
    groups: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        if is_old(record, target):
            groups[record.workload].append(record)
    return _assigned(groups, calls) if groups else {}


def _assigned(
    groups: Mapping[str, list[Record]], calls: Sequence[LoweredCall]
) -> dict[str, Workload]:
    """One node may have several kernels, and a file may hold several shapes of one node. So each
    layer takes one group of records, and the pairs that fit best come first."""
    layers = dict.fromkeys(
        _Layer(call.workload, about(call.origins, None))
        for call in calls
        if call.workload and call.is_last
    )
    hashes = {layer: _printed_hash(layer.workload) for layer in layers}
    found = {old: layer.workload for layer, old in hashes.items() if old in groups}
    taken = {layer for layer, old in hashes.items() if old in groups}
    pairs = _named_pairs({old: one for old, one in groups.items() if old not in found}, layers)
    for old, layer in sorted(pairs, key=lambda pair: _misfit(groups[pair[0]], pair[1].workload)):
        if old not in found and layer not in taken:
            found[old] = layer.workload
            taken.add(layer)
    return found


def _named_pairs(
    groups: Mapping[str, list[Record]], layers: Iterable[_Layer]
) -> Iterator[tuple[str, _Layer]]:
    """Each group with the layers that have most of its nodes, since fusion may have changed."""
    by_node = defaultdict(list)
    for layer in layers:
        for node in filter(None, layer.about.split(", ")):
            by_node[node].append(layer)
    for old, group in groups.items():
        nodes = dict.fromkeys(node for record in group for node in record.about.split(", "))
        shared = Counter(layer for node in nodes for layer in by_node[node])
        most = max(shared.values(), default=0)
        yield from ((old, layer) for layer, count in shared.items() if count == most)


def _misfit(group: list[Record], workload: Workload) -> tuple[bool, float]:
    """Chosen records first, and then by the cost of the group's best schedule over the default."""
    best = min(group, key=lambda one: (one.outcome != "chosen", one.relative or math.inf))
    if offer := workload.offer_of(best.schedule):
        return best.outcome != "chosen", offer.cost() / max(workload.default.cost(), 1e-9)
    return True, math.inf


def _printed_hash(workload: Workload) -> str:
    nest = workload.nest
    parts = nest.parts if isinstance(nest, GroupNest) else [nest]
    roots = [root for part in parts for root in (part.value, part.offset, *part.axes)]
    texts = [f"{root.dtype} {root}" for root in roots]
    texts += [f"{axis} {axis.extent}" for axis in find_all(Variable, *roots)]
    texts += [f"{size} {workload.context.typical(size)}" for size in symbols_in(*roots)]
    texts += sorted(buffer.name for buffer in nest.constants)
    buffers = {one for part in parts for one in (part.output, *part.value.sources)}
    encoded = (one for one in buffers if one.encoding and not is_widened(one.encoding))
    texts += sorted(f"{one.name} {one.encoding}".replace("bfloat", "uint") for one in encoded)
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:24]
