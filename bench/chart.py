"""The table of latencies as a chart."""

from collections.abc import Sequence
from pathlib import Path

_LEFT, _SCALE, _BAR = 170, 400, 13
_COLOURS = ("#2f6fde", "#8db4f5")


def draw(table: Sequence[Sequence[object]], path: Path) -> None:
    headings, *rows = table
    counts, parts, top = list(dict.fromkeys(row[1] for row in rows)), [], 26
    for name, threads, ratio in ((*row[:2], row[headings.index("ratio")]) for row in rows):
        position, end = counts.index(threads), _LEFT + _SCALE * float(ratio)
        top += _BAR + (1 if position else 9)
        bar = f'x="{_LEFT}" y="{top}" width="{end - _LEFT:.0f}" height="{_BAR}"'
        parts.append(f'<rect {bar} fill="{_COLOURS[position % 2]}"/>')
        parts.append(f'<text x="{end + 5:.0f}" y="{top + 11}">{ratio} on {threads}</text>')
        if not position:
            parts.append(f'<text x="{_LEFT - 8}" y="{top + 18}" text-anchor="end">{name}</text>')
    peer, height = _LEFT + _SCALE, top + 30
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{peer + 90}" height="{height}"',
        ' font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="20">Bevel\'s time over the faster peer\'s, by number of threads</text>',
        f'<path d="M{peer} 40V{height - 8}" stroke="#999" stroke-dasharray="4 3"/>',
        f'<text x="{peer}" y="34" text-anchor="middle">the faster peer</text>',
    ]
    path.write_text("\n".join([*lines, *parts, "</svg>\n"]))
