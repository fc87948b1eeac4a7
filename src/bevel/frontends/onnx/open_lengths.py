"""Operands whose last axis is open, though their operator allows it only a few sizes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

from bevel.frontends.onnx import alternatives
from bevel.frontends.onnx.call import Call, Converter
from bevel.frontends.onnx.types import Alternative
from bevel.ir.arithmetic import load
from bevel.ir.graph import Tensor
from bevel.ops.sizes import as_condition


def with_length_among(
    position: int, lengths_of: Callable[[Call], Sequence[int]]
) -> Callable[[Converter], Converter]:
    """Converts the node once for each length. Its one result has the type of its first input."""

    def decorate(converter: Converter) -> Converter:
        def convert(call: Call) -> Tensor | Sequence[Tensor]:
            x = call.optional(position)
            if not (x and x.rank and x.shape[-1].known is None and (lengths := lengths_of(call))):
                return converter(call)

            def fixed(given: list[Tensor]) -> list[Tensor]:
                result = converter(call.with_input(position, given[0]))
                result = result if isinstance(result, Tensor) else result[0]
                for one in alternatives.forms_of(result):
                    call.types.declare(one, call.types.of(call[0]))
                return [result]

            return alternatives.for_each_form(call.scope, [_one_of(call, x, lengths)], fixed)

        return convert

    return decorate


def _one_of(call: Call, x: Tensor, lengths: Sequence[int]) -> Tensor:
    builder, length = call.builder, x.shape[-1]
    tests = [as_condition(length.equals(one)) for one in lengths]
    message = f"an operand's last axis is {{}}, not {' or '.join(map(str, lengths))}"
    builder.require(functools.reduce(operator.or_, tests), message, length)

    def view(size: int) -> Tensor:
        result = builder.compute([*x.shape[:-1], size], lambda at: load(x, at, at[-1] < length))
        return call.types.declare(result, call.types.of(x))

    value = view(lengths[-1])
    for test, size in zip(tests, lengths[:-1], strict=False):
        value = Alternative.of(test, view(size), value)
    return value
