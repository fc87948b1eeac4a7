"""Stencils: pooling, and convolutions that are depthwise or have few channels."""

from bevel.compiler.backends.cpu.stencil.generator import StencilGenerator
from bevel.compiler.backends.cpu.stencil.loops import StencilSchedule
from bevel.compiler.backends.cpu.stencil.recognition import Stencil, as_stencil

__all__ = ["Stencil", "StencilGenerator", "StencilSchedule", "as_stencil"]
