"""What these operators share: they work on stored numbers, of a few types."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from bevel.compiler.frontends.tflite.call import Converter, TfliteCall, custom_operator, results_of
from bevel.compiler.frontends.tflite.operators.control import from_stored, state_for
from bevel.compiler.ir.expression import Index
from bevel.compiler.ir.graph import Tensor
from bevel.errors import ModelError, UnsupportedError
from bevel.support.types import INT32, DataType


def signal_operator(name: str) -> Callable[[Converter], Converter]:
    """For a function whose results are as stored."""

    def register(converter: Converter) -> Converter:
        custom_operator(f"Signal{name}")(
            lambda call: from_stored(call, results_of(converter(call)))
        )
        return converter

    return register


def operand(call: TfliteCall, position: int, *types: DataType, rank: int | None = None) -> Tensor:
    """Without a `rank`, it has any but 0."""
    x = call.stored(position)
    if x.dtype not in types:
        wanted = " or ".join(map(str, types))
        raise UnsupportedError(f"its input number {position + 1} is {x.dtype}, and not {wanted}")
    if x.rank == 0 if rank is None else x.rank != rank:
        raise ModelError(f"its input number {position + 1} cannot have {x.rank} dimensions")
    return x


def setting(call: TfliteCall, name: str, low: int = 0, high: int = int(INT32.highest)) -> int:
    if not low <= (value := call.field(name)) <= high:
        raise ModelError(f"its {name} is {value:.0f}, and has to be from {low} to {high}")
    return int(value)


def fixed(size: Index) -> int:
    if not isinstance(size, int) and size.known is None:
        raise UnsupportedError("it needs fixed sizes. Give the model's inputs those with --shape")
    return int(size)


def memory(call: TfliteCall, name: str, dtype: DataType, shape: Sequence[Index]) -> Tensor:
    """State that belongs to this operator alone."""
    return state_for(call, (name, id(call.output)), dtype, list(map(fixed, shape)))
