"""Places the kernels of a model in layers, top to bottom, in time that follows their number."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

BOX_WIDTH, BOX_HEIGHT = 152, 36
_COLUMN, _LAYER = BOX_WIDTH + 10, BOX_HEIGHT + 18
_WIDEST_LAYER = 4  # What does not fit moves down.
_MARGIN = 8
_FURTHEST_SWING = 48


class GraphLayout(NamedTuple):
    width: int
    height: int
    corners: list[tuple[float, float]]  # The top left of each box.
    edges: list[str]  # As SVG paths.
    box: tuple[int, int] = (BOX_WIDTH, BOX_HEIGHT)


def lay_out(sources: Sequence[Sequence[int]]) -> GraphLayout:
    """`sources` has, for each kernel, the earlier ones that it reads from."""
    depths, layers = _depths(sources), defaultdict[int, list[int]](list)
    for kernel, depth in enumerate(depths):
        layers[depth].append(kernel)
    columns = max(map(len, layers.values()), default=1)
    width = columns * _COLUMN + 2 * (_MARGIN + _FURTHEST_SWING)
    corners = [(0.0, 0.0)] * len(sources)
    for depth, members in sorted(layers.items()):
        # Each goes near the middle of its sources, so that few edges cross.
        members.sort(
            key=lambda one: statistics.fmean([corners[at][0] for at in sources[one]] or [0])
        )
        left = (width - len(members) * _COLUMN + _COLUMN - BOX_WIDTH) / 2
        for position, kernel in enumerate(members):
            corners[kernel] = (left + position * _COLUMN, _MARGIN + depth * _LAYER)
    edges = [
        _edge(corners[source], corners[kernel], width)
        for kernel, read in enumerate(sources)
        for source in read
    ]
    return GraphLayout(width, 2 * _MARGIN + (max(depths, default=0) + 1) * _LAYER, corners, edges)


def _depths(sources: Sequence[Sequence[int]]) -> list[int]:
    """Below all sources, and never above a kernel that ran much earlier."""
    depths: list[int] = []
    filled: dict[int, int] = defaultdict(int)
    floor = 0
    for read in sources:
        depth = max([floor - _WIDEST_LAYER, *(depths[source] + 1 for source in read)])
        depth = max(depth, 0) if read else floor
        while filled[depth] == _WIDEST_LAYER:
            depth += 1
        filled[depth] += 1
        floor = max(floor, depth)
        depths.append(depth)
    return depths


def _edge(start: tuple[float, float], end: tuple[float, float], width: int) -> str:
    """One that skips layers swings around the side, and not behind the boxes between."""
    (x0, y0), (x1, y1) = start, end
    layers = round((y1 - y0) / _LAYER)
    if layers == 1:
        x0, x1, y0, middle = x0 + BOX_WIDTH / 2, x1 + BOX_WIDTH / 2, y0 + BOX_HEIGHT, y1 - 9
        return f"M{x0:g} {y0:g}C{x0:g} {middle:g} {x1:g} {middle:g} {x1:g} {y1:g}"
    swing = min(14 + 6 * layers, _FURTHEST_SWING)
    if x0 + x1 + BOX_WIDTH >= width:
        x0, x1, side = x0 + BOX_WIDTH, x1 + BOX_WIDTH, max(x0, x1) + BOX_WIDTH + swing
    else:
        side = min(x0, x1) - swing
    y0, y1 = y0 + BOX_HEIGHT / 2, y1 + BOX_HEIGHT / 2
    return f"M{x0:g} {y0:g}C{side:g} {y0:g} {side:g} {y1:g} {x1:g} {y1:g}"
