"""How a Loop carries each of its values in tensors.

The form that a value needs shows only once the body has been converted. Then the carrier in use
raises `Outgrown` with a wider one, and the body is converted again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from bevel.errors import UnsupportedError
from bevel.frontends.onnx import alternatives
from bevel.frontends.onnx.call import Scope
from bevel.frontends.onnx.types import (
    Alternative,
    AnySequence,
    RaggedSequence,
    TensorSequence,
)
from bevel.ir.expression import Expression, constant
from bevel.ir.graph import Tensor
from bevel.ops import ragged
from bevel.ops.builder import Builder
from bevel.ops.control import Following


class Outgrown(Exception):
    def __init__(self, old: Carrier, new: Carrier) -> None:
        self.old, self.new = old, new


@dataclass(eq=False)
class Carrier:
    """For a sequence or an optional that no round changes. It needs no tensor."""

    scope: Scope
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


def carrier_for(scope: Scope, first: Tensor) -> Carrier:
    return _Plain(scope, first) if alternatives.is_plain(first) else Carrier(scope, first)


class _Plain(Carrier):
    def initial(self) -> list[Tensor]:
        return [self.first]

    def value(self, counter: Expression, parts: Sequence[Tensor]) -> Tensor:
        return self.scope.types.declare(parts[0], self.scope.types.of(self.first))

    def following(self, parts: Sequence[Tensor], result: Tensor) -> Following:
        forms = list(alternatives.forms_of(result))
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
        builder = self.scope.builder
        after = alternatives.folded(
            self.scope,
            result,
            lambda one: as_ragged(builder, one, self.template),
            lambda condition, *pair: ragged.merged(builder, condition, *pair),
        )
        if (template := ragged.common(self.template, after.template)) != self.template:
            raise Outgrown(self, replace(self, template=template))
        return ragged.following(builder, ragged.from_parts(parts, template), after)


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
            if isinstance(outgrown.new, _AfterFirstRound):
                raise UnsupportedError("a carried value changes its rank in each round") from None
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


def _template(builder: Builder, sequences: Sequence[Tensor]) -> ragged.Template:
    found = [one.items.template for one in sequences if isinstance(one, RaggedSequence)]
    lists = (one.items for one in sequences if isinstance(one, TensorSequence))
    found += [ragged.template_of(builder, item) for items in lists for item in items]
    return ragged.common(*found) if found else ()
