"""How a Loop carries each of its values in tensors.

The form that a value needs shows only once the body has been converted. Then the carrier in use
raises `Outgrown` with a wider one, and the body is converted again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from bevel.compiler.frontends.onnx import alternatives
from bevel.compiler.frontends.onnx.call import OnnxScope
from bevel.compiler.frontends.onnx.types import (
    Alternative,
    AnySequence,
    ElementType,
    RaggedSequence,
    TensorSequence,
    require_tensors,
)
from bevel.compiler.ir.arithmetic import load
from bevel.compiler.ir.expression import ZERO, Expression, constant
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops import ragged
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.control import Following
from bevel.errors import UnsupportedError


class Outgrown(Exception):
    def __init__(self, old: Carrier, new: Carrier) -> None:
        self.old, self.new = old, new


@dataclass(eq=False)
class Carrier:
    """For a sequence or an optional that no round changes. It needs no tensor."""

    scope: OnnxScope
    first: Tensor

    def initial(self) -> list[Tensor]:
        return []

    def value(self, counter: Expression, parts: Sequence[Tensor]) -> Tensor:
        return self.first

    def following(self, parts: Sequence[Tensor], result: Tensor) -> Following:
        if result is self.first:
            return []
        forms = [self.first, *alternatives.forms_of(result)]
        if isinstance(self.first, AnySequence):
            wider = _Sequence(self.scope, self.first, _template(self.scope.builder, forms))
            raise Outgrown(self, wider)
        raise Outgrown(self, _AfterFirstRound.of(self, forms[1:]))


def carrier_for(scope: OnnxScope, first: Tensor) -> Carrier:
    return _Plain(scope, first) if alternatives.is_plain(first) else Carrier(scope, first)


class _Plain(Carrier):
    def initial(self) -> list[Tensor]:
        return [self.first]

    def value(self, counter: Expression, parts: Sequence[Tensor]) -> Tensor:
        return self.scope.types.declare(parts[0], self.scope.types.of(self.first))

    def following(self, parts: Sequence[Tensor], result: Tensor) -> Following:
        forms = list(alternatives.forms_of(result))
        if len({one.rank for one in forms if alternatives.is_plain(one)}) > 1:
            raise Outgrown(self, _AnyRank.of(self, forms))
        if all(one.rank != self.first.rank for one in forms):
            raise Outgrown(self, _AfterFirstRound.of(self, forms))
        return [alternatives.as_tensor(self.scope, result, self.first.rank)]


@dataclass(eq=False)
class _Sequence(Carrier):
    template: ragged.Template

    def initial(self) -> list[Tensor]:
        builder = self.scope.builder
        return ragged.parts_of(builder, as_ragged(builder, self.first, self.template))

    def value(self, counter: Expression, parts: Sequence[Tensor]) -> Tensor:
        types = self.scope.types
        return types.ragged(ragged.from_parts(parts, self.template), types.of(self.first))

    def following(self, parts: Sequence[Tensor], result: Tensor) -> Following:
        builder, after = self.scope.builder, self._as_list(result)
        if (template := ragged.common(self.template, after.template)) != self.template:
            raise Outgrown(self, replace(self, template=template))
        return ragged.following(builder, ragged.from_parts(parts, template), after)

    def _as_list(self, result: Tensor) -> ragged.Ragged:
        builder = self.scope.builder
        return _merged(self.scope, result, lambda one: as_ragged(builder, one, self.template))


class _AnyRank(_Sequence):
    """For a tensor whose rank changes from round to round. It is the only item of a list."""

    @classmethod
    def of(cls, carrier: Carrier, forms: Sequence[Tensor]) -> _AnyRank:
        scope, plain = carrier.scope, filter(alternatives.is_plain, [carrier.first, *forms])
        templates = (ragged.template_of(scope.builder, one) for one in plain)
        return cls(scope, carrier.first, ragged.common(*templates))

    def initial(self) -> list[Tensor]:
        return ragged.parts_of(self.scope.builder, self._as_list(self.first))

    def value(self, counter: Expression, parts: Sequence[Tensor]) -> Tensor:
        items, kind = ragged.from_parts(parts, self.template), self.scope.types.of(self.first)
        return item_of(self.scope, items, kind, ZERO)

    def _as_list(self, result: Tensor) -> ragged.Ragged:
        return ragged.widened(self.scope.builder, as_only_item(self.scope, result), self.template)


@dataclass(eq=False)
class _AfterFirstRound(Carrier):
    """For a value that begins as a scalar or an empty optional, say, and then keeps one form."""

    later: Carrier

    @classmethod
    def of(cls, carrier: Carrier, forms: Sequence[Tensor]) -> _AfterFirstRound:
        scope, builder = carrier.scope, carrier.scope.builder
        plain = [one for one in forms if alternatives.is_plain(one)]
        sequences = [one for one in forms if isinstance(one, AnySequence)]
        if plain:
            like = _Placeholder(scope, plain[0])
        elif sequences:
            empty = scope.types.sequence([], scope.types.of(sequences[0]))
            return cls(scope, carrier.first, _Sequence(scope, empty, _template(builder, sequences)))
        else:
            return cls(scope, carrier.first, Carrier(scope, forms[0]))
        return cls(scope, carrier.first, like)

    def initial(self) -> list[Tensor]:
        return self.later.initial()

    def value(self, counter: Expression, parts: Sequence[Tensor]) -> Tensor:
        return Alternative.of(counter.equals(0), self.first, self.later.value(counter, parts))

    def following(self, parts: Sequence[Tensor], result: Tensor) -> Following:
        try:
            return self.later.following(parts, result)
        except Outgrown as outgrown:
            if isinstance(outgrown.new, _AfterFirstRound | _AnyRank):
                forms = [self.later.first, *alternatives.forms_of(result)]
                if not all(map(alternatives.is_plain, [self.first, *forms])):
                    raise UnsupportedError("a carried optional changes its rank") from None
                raise Outgrown(self, _AnyRank.of(self, forms)) from None
            raise Outgrown(self, replace(self, later=outgrown.new)) from None


class _Placeholder(_Plain):
    """`first` gives only the form, since no round reads what it begins as."""

    def initial(self) -> list[Tensor]:
        builder = self.scope.builder
        shape = [0 if size is None else size for size in ragged.template_of(builder, self.first)]
        return [builder.compute(shape, lambda _: constant(0, self.first.dtype))]


def as_ragged(builder: Builder, sequence: Tensor, template: ragged.Template) -> ragged.Ragged:
    """With room for items that fit `template`."""
    if isinstance(sequence, RaggedSequence):
        return ragged.widened(builder, sequence.items, template)
    if not isinstance(sequence, TensorSequence):
        raise UnsupportedError("a value is a sequence in one round, and not in another")
    return ragged.of(builder, sequence.items, sequence.dtype, template)


def by_rank(
    scope: OnnxScope, items: ragged.Ragged, kind: ElementType, position: Expression
) -> Tensor:
    """The sequence as if all its items had the rank of that one, which a run decides."""
    builder = scope.builder
    *lower, highest = range(ragged.lowest_rank(items.template), len(items.template) + 1)
    if not lower:
        return scope.types.ragged(items, kind)
    ranks = ragged.ranks_of(builder, items)
    found = builder.compute([], lambda _: load(ranks, (position,), position < items.length))
    value = scope.types.ragged(ragged.of_rank(builder, items, highest), kind)
    for rank in reversed(lower):
        view = scope.types.ragged(ragged.of_rank(builder, items, rank), kind)
        value = Alternative.of(found[()].equals(rank), view, value)
    return value


def item_of(
    scope: OnnxScope, items: ragged.Ragged, kind: ElementType, position: Expression
) -> Tensor:
    """It has a form for each rank that the items may have."""

    def read(given: list[Tensor]) -> list[Tensor]:
        (view,) = given
        assert isinstance(view, RaggedSequence)
        return [scope.types.declare(ragged.item_at(scope.builder, view.items, position), kind)]

    return alternatives.for_each_form(scope, [by_rank(scope, items, kind, position)], read)[0]


def as_only_item(scope: OnnxScope, value: Tensor) -> ragged.Ragged:
    """A list that holds a tensor of any rank."""

    def listed(one: Tensor) -> ragged.Ragged:
        require_tensors([one], "a value whose rank changes")
        return ragged.of(scope.builder, [one], one.dtype, ragged.template_of(scope.builder, one))

    return _merged(scope, value, listed)


def _merged(
    scope: OnnxScope, value: Tensor, listed: Callable[[Tensor], ragged.Ragged]
) -> ragged.Ragged:
    def merge(condition: Expression, first: ragged.Ragged, second: ragged.Ragged) -> ragged.Ragged:
        return ragged.merged(scope.builder, condition, first, second)

    return alternatives.folded(scope, value, listed, merge)


def _template(builder: Builder, sequences: Sequence[Tensor]) -> ragged.Template:
    found = [one.items.template for one in sequences if isinstance(one, RaggedSequence)]
    lists = (one.items for one in sequences if isinstance(one, TensorSequence))
    found += [ragged.template_of(builder, item) for items in lists for item in items]
    return ragged.common(*found) if found else ()
