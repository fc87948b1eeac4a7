"""Operands whose last axis is dynamic, though their operator needs to know its size."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

from bevel.compiler.frontends.onnx import alternatives
from bevel.compiler.frontends.onnx.call import Converter, OnnxCall
from bevel.compiler.ir.arithmetic import load
from bevel.compiler.ir.expression import Expression, constant
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops.sizes import as_condition

# Where the length decides a rank, each node that reads the result is converted for each of these.
RANKS = range(7)


def with_length_among(
    positions: int | Sequence[int], lengths_of: Callable[[OnnxCall], Sequence[int]]
) -> Callable[[Converter], Converter]:
    """Converts the node once for each length, which the operands at several positions share."""
    places = [positions] if isinstance(positions, int) else positions

    def decorate(converter: Converter) -> Converter:
        def convert(call: OnnxCall) -> Tensor | Sequence[Tensor]:
            given = {at: x for at in places if (x := call.optional(at)) and x.rank}
            sizes = [x.shape[-1] for x in given.values()]
            known = [size.known for size in sizes if size.known is not None]
            if len(known) == len(sizes) or not (lengths := known[:1] or lengths_of(call)):
                return converter(call)
            _require_among(call, sizes, lengths)
            side = functools.partial(_with_length, converter, call, given)
            return _for_each(call, sizes[0], lengths, side)

        return convert

    return decorate


def up_to_rank(call: OnnxCall) -> range:
    """For a list of some of the first input's axes."""
    return range(call[0].rank + 1)


def _require_among(call: OnnxCall, sizes: Sequence[Expression], lengths: Sequence[int]) -> None:
    length, *others = sizes
    for other in others:
        call.builder.require(other.equals(length), "its lists have {} and {} items", length, other)
    tests = [as_condition(length.equals(one)) for one in lengths]
    message = f"an operand's last axis is {{}}, not {' or '.join(map(str, lengths))}"
    call.builder.require(functools.reduce(operator.or_, tests), message, length)


def _for_each(
    call: OnnxCall,
    length: Expression,
    lengths: Sequence[int],
    side: Callable[[int], Sequence[Tensor]],
) -> Sequence[Tensor]:
    first, *rest = lengths
    if not rest:
        return side(first)
    others = functools.partial(_for_each, call, length, rest, side)
    return alternatives.choose(call.scope, length.equals(first), lambda: side(first), others)


def _with_length(
    converter: Converter, call: OnnxCall, given: dict[int, Tensor], length: int
) -> Sequence[Tensor]:
    for position, x in given.items():
        call = call.with_input(position, _view(call, x, length))
    result = converter(call)
    results = [result] if isinstance(result, Tensor) else result
    for position, value in enumerate(results):
        for one in alternatives.forms_of(value):
            call.typed(position, one)
    return results


def _view(call: OnnxCall, x: Tensor, length: int) -> Tensor:
    if x.shape[-1].known is not None:
        return x
    shape = [*x.shape[:-1], constant(length)]
    view = call.builder.compute(shape, lambda at: load(x, at, at[-1] < x.shape[-1]))
    return call.types.declare(view, call.types.of(x))
