"""Phrases that several results share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from bevel.support.text import show_shape

Facts = Mapping[str, object]  # One with an empty value is left out.

_GEMMS = (
    "Conv",
    "ConvTranspose",
    "Einsum",
    "Gemm",
    "MatMul",
    "BATCH_MATMUL",
    "CONV_2D",
    "DEPTHWISE_CONV_2D",
    "FULLY_CONNECTED",
    "TRANSPOSE_CONV",
)
_VIEWS = (
    "Expand",
    "Flatten",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
    "PAD",
    "RESHAPE",
    "SQUEEZE",
    "TRANSPOSE",
)


def pairs(values: Mapping[str, object], between: str) -> str:
    return ", ".join(f"{name}{between}{value}" for name, value in values.items())


def shapes(by_name: Mapping[str, Sequence[int]]) -> str:
    return pairs({name: show_shape(shape) for name, shape in by_name.items()}, " ")


def rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 1 else f"{value:.2f}"


def megahertz(hertz: int) -> str:
    return f"{hertz / 1e6:g} MHz"


def main_first(nodes: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Operators and names, led by the node that does most, and not by a view in front of it."""
    return sorted(nodes, key=lambda pair: (pair[0] not in _GEMMS, pair[0] in _VIEWS))
