"""Winograd's method along one axis, for float windows that are not a dense 3x3.

A patch is a few results in a row, and each takes about half as many multiplications as it has taps.
The taps along other axes count as more channels.
"""

from bevel.compiler.backends.cpu.winograd.one_axis.generator import OneAxisGenerator
from bevel.compiler.backends.cpu.winograd.one_axis.window import as_one_axis_window

__all__ = ["OneAxisGenerator", "as_one_axis_window"]
