"""Values that one tensor cannot stand for, since a branch decides their rank or their kind.

Such a value stays a pair. A node that reads it is converted once for each side, under the same
condition, until its results fit one tensor again or one side turns out to be unable to run.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from bevel.compiler.frontends.onnx.call import OnnxScope
from bevel.compiler.frontends.onnx.types import Alternative, Composite
from bevel.compiler.ir.expression import TRUE, Expression
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops import branches
from bevel.compiler.ops.builder import Result
from bevel.compiler.ops.sizes import as_condition
from bevel.errors import ModelError, UnsupportedError

Side = Callable[[], Sequence[Tensor]]

_MOST_FORMS = 64
_MOST_FORMS_OF_SIZES = 4


def choose(
    scope: OnnxScope,
    condition: Expression,
    chosen: Side,
    otherwise: Side,
    defers_refusals: bool = True,
) -> Sequence[Tensor]:
    """The results of whichever side the condition takes."""
    condition = as_condition(condition)
    sides = (_apart(scope, chosen), _apart(scope, otherwise))
    first, *second = branches.fork(scope.builder, condition, *sides, defers_refusals)
    if not second:
        return first
    if len(first) != len(second[0]):
        raise ModelError(f"its branches give {len(first)} and {len(second[0])} results")
    return [either(scope, condition, *pair) for pair in zip(first, second[0], strict=True)]


def for_each_form(
    scope: OnnxScope, values: Sequence[Tensor], function: Callable[[list[Tensor]], Sequence[Tensor]]
) -> Sequence[Tensor]:
    """`function` never sees an `Alternative`."""
    values = [decided(scope, one) for one in values]
    for one in values:
        if isinstance(one, Alternative):

            def side() -> Sequence[Tensor]:
                return for_each_form(scope, values, function)

            return choose(scope, one.condition, side, side)
    return function(values)


def either(scope: OnnxScope, condition: Expression, first: Tensor, second: Tensor) -> Tensor:
    if first is second:
        return first
    forms = [*forms_of(first), *forms_of(second)]
    ranks = {None if isinstance(one, Composite) else one.rank for one in forms}
    kinds = {scope.types.of(one) for one in forms if not isinstance(one, Composite)}
    if len(kinds) > 1:
        raise ModelError(f"its branches give the types {' and '.join(sorted(map(str, kinds)))}")
    # Shapes and axes are worth more as the constants that they are on each side.
    are_sizes = all(scope.builder.is_known(one) and not one.dtype.is_float for one in forms)
    if None in ranks or len(ranks) > 1 or (are_sizes and len(forms) <= _MOST_FORMS_OF_SIZES):
        if len(forms) > _MOST_FORMS:
            raise UnsupportedError(f"branches give one value over {_MOST_FORMS} forms, the limit")
        return Alternative.of(condition, first, second)
    return as_tensor(scope, Alternative.of(condition, first, second))


def as_tensor(scope: OnnxScope, value: Tensor, rank: int | None = None) -> Tensor:
    """One tensor, of the given rank or else its highest. A run that gives another form fails."""
    value, plain = decided(scope, value), [one for one in forms_of(value) if is_plain(one)]
    wanted = max((one.rank for one in plain), default=0) if rank is None else rank

    def require_rank(one: Tensor) -> Tensor:
        if not is_plain(one) or one.rank != wanted:
            found = f"rank {one.rank}" if is_plain(one) else "a sequence or an empty optional"
            raise UnsupportedError(f"a value that needs one rank here, {wanted}, is of {found}")
        return one

    def merge(condition: Expression, first: Tensor, second: Tensor) -> Tensor:
        merged = branches.merge(scope.builder, condition, first, second)
        return merged if merged is first else scope.types.declare(merged, scope.types.of(first))

    return folded(scope, value, require_rank, merge)


def folded(
    scope: OnnxScope,
    value: Tensor,
    convert: Callable[[Tensor], Result],
    merge: Callable[[Expression, Result, Result], Result],
) -> Result:
    """Converts each form on its own side, and merges the results."""
    value = decided(scope, value)
    if not isinstance(value, Alternative):
        return convert(value)

    def side() -> Result:
        return folded(scope, value, convert, merge)

    first, *second = branches.fork(scope.builder, value.condition, side, side, True)
    return merge(value.condition, first, second[0]) if second else first


def decided(scope: OnnxScope, value: Tensor) -> Tensor:
    """Without the forms that cannot occur here."""
    while isinstance(value, Alternative):
        if not (known := scope.builder.decide(value.condition)).is_constant:
            break
        value = value.sides[known is not TRUE]
    return value


def forms_of(value: Tensor) -> Iterator[Tensor]:
    if isinstance(value, Alternative):
        yield from (form for side in value.sides for form in forms_of(side))
    else:
        yield value


def is_plain(value: Tensor) -> bool:
    return not isinstance(value, Composite)


def _apart(scope: OnnxScope, side: Side) -> Side:
    def convert() -> Sequence[Tensor]:
        with scope.integers.in_subgraph():
            return [decided(scope, one) for one in side()]

    return convert
