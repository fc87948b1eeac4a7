"""What a tensor is to a decoder, where it is one of its inputs or a view of one."""

from __future__ import annotations

from typing import Literal

from bevel.artifact.decoder_inputs import DecoderInputs
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops.builder import Builder


def role_of(builder: Builder, tensor: Tensor) -> Literal["tokens", "positions"] | None:
    name = builder.input_behind(tensor)
    if not name or not (roles := builder.once(_roles_of_inputs, builder)):
        return None
    if name == roles.tokens:
        return "tokens"
    return "positions" if name in roles.positions else None


def _roles_of_inputs(builder: Builder) -> DecoderInputs | None:
    shapes = {
        name: [str(size) if size.known is None else size.known for size in tensor.shape]
        for name, tensor in builder.graph.inputs.items()
    }
    return DecoderInputs.among(shapes)
