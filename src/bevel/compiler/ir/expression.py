"""The one expression language: dimensions, indices and values, in the graph and in loops.

Expressions are immutable and interned, so two are equal exactly when they are the same object.
Write them with Python's operators and the functions of `arithmetic` and `index`, which simplify
as they go; `make` builds a node as it stands. Expressions are pure and have no lazy branches:
what must not happen, such as a read outside a tensor, is stopped by the guard of the load.
"""

from __future__ import annotations

import functools
import threading
import weakref
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from enum import Enum, IntEnum, auto
from typing import Any, ClassVar, NamedTuple, NoReturn, ParamSpec, Protocol, TypeVar, cast

import numpy as np

from bevel.support.types import BOOL, INDEX, DataType


class Opcode(IntEnum):
    # Leaves.
    CONSTANT = auto()
    SYMBOL = auto()  # A size that is known only at run time.
    VARIABLE = auto()  # Takes each value from 0 up to its extent.
    LOCAL = auto()  # A named value in a loop nest.
    # Index polynomials; see `index`.
    SUM = auto()
    PRODUCT = auto()
    FLOOR_DIVIDE = auto()
    NONNEGATIVE = auto()
    CAPPED_PRODUCT = auto()  # Of two sizes; it saturates where a product would overflow.
    # Values. Integers wrap; floats round to nearest, once for each operation.
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    MULTIPLY_ADD = auto()  # Rounds once; see `Target.has_fused_multiply_add` for the exception.
    DIVIDE = auto()  # Integers truncate, and give 0 for a divisor of 0.
    NEGATE = auto()
    MINIMUM = auto()  # Integers and indices only: floats spell out what happens to NaN.
    MAXIMUM = auto()
    SQUARE_ROOT = auto()
    FLOOR = auto()
    ROUND_EVEN = auto()
    BIT_AND = auto()
    BIT_OR = auto()
    BIT_XOR = auto()
    SHIFT_LEFT = auto()  # The count is below the width.
    SHIFT_RIGHT = auto()
    LESS = auto()
    LESS_EQUAL = auto()
    EQUAL = auto()
    AND = auto()
    NOT = auto()
    SELECT = auto()
    CAST = auto()  # From float to integer it truncates, and is defined only in range.
    REINTERPRET = auto()
    # Written out in the operations above by `elementary`.
    EXP = auto()
    EXP_MINUS_ONE = auto()
    EXP_OF_NONPOSITIVE = auto()  # For weights that are summed with 1: the least of them are 0.
    LOG = auto()
    TANH = auto()
    ERF = auto()
    POWER = auto()
    # Memory and iteration.
    LOAD = auto()  # (guard, *indices): 0 where the guard is false, and then nothing is read.
    REDUCE = auto()  # (term, *variables)
    # Vectors, in loops only.
    BROADCAST = auto()
    VECTOR = auto()  # One operand for each lane.
    LANE = auto()
    VECTOR_LOAD = auto()  # (guard, offset, count): the lanes from `count` on are 0.
    DOT_ADD = auto()  # (left, right, sums); see `encodings.Dot`.
    # Ranks depend on these numbers, and the order of terms on ranks, so new operations go last.
    # (x, low, high): a float32 to the nearest int32 in a constant range within 2**22. Halves go to
    # the even one, and NaN to `low`.
    ROUND_WITHIN = auto()
    MULTIPLY_HIGH = auto()  # Of int32: the product over 2**31, halves up. Not for two of the least.
    SINE = auto()  # Written out by `elementary`.
    COSINE = auto()


class Reduction(Enum):
    SUM = "sum"
    PRODUCT = "product"
    MAXIMUM = "maximum"
    MINIMUM = "minimum"
    PEAK = "peak"  # A maximum that passes over NaN, which makes it one instruction.


class Source(Protocol):
    """What a load reads: a tensor in the graph, a buffer in loops."""

    @property
    def name(self) -> str: ...

    @property
    def dtype(self) -> DataType: ...


class Symbol(NamedTuple):
    name: str  # Made by Bevel, and safe in C.
    label: str  # The user's text.
    limit: int


class Variable(NamedTuple):
    name: str
    extent: Expression


class Local(NamedTuple):
    name: str
    is_nonnegative: bool


class Expression:
    """One node. `attribute` holds whatever is not an operand, such as a constant's value."""

    __slots__ = (
        "__weakref__",
        "attribute",
        "bounds",
        "dtype",
        "is_constant",
        "lanes",
        "opcode",
        "operands",
        "rank",
        "sources",
        "variables",
    )

    # The simplifier and the printer build on this class, so the package hands them to it.
    apply: ClassVar[Callable[..., Expression]]
    show: ClassVar[Callable[[Expression], str]]

    opcode: Opcode
    dtype: DataType
    lanes: int
    operands: tuple[Expression, ...]
    attribute: Any
    rank: int  # Orders terms. It depends on structure alone, so generated code is reproducible.
    variables: frozenset[Expression]  # The free ones.
    sources: frozenset[Any]
    bounds: tuple[int, int] | None  # Filled in by `index.bounds`.
    is_constant: bool

    @property
    def known(self) -> int | None:
        """The value of an integer constant, or None for any other expression."""
        return int(self.attribute) if self.is_constant and not self.dtype.is_float else None

    @property
    def extent(self) -> Expression:
        """How many values a variable takes."""
        variable: Variable = self.attribute
        return variable.extent

    def __int__(self) -> int:
        if self.known is None:
            raise TypeError(f"{self} is not an integer constant")
        return self.known

    def __bool__(self) -> NoReturn:
        raise TypeError("an expression has no truth value when compiling; compare it with TRUE")

    def __reduce__(self) -> tuple[Any, ...]:
        return make, (self.opcode, self.dtype, self.operands, self.attribute, self.lanes)

    def __repr__(self) -> str:
        return Expression.show(self)

    def __add__(self, other: Operand) -> Expression:
        return Expression.apply(Opcode.ADD, self, other)

    def __radd__(self, other: Operand) -> Expression:
        return Expression.apply(Opcode.ADD, other, self)

    def __sub__(self, other: Operand) -> Expression:
        return Expression.apply(Opcode.SUBTRACT, self, other)

    def __rsub__(self, other: Operand) -> Expression:
        return Expression.apply(Opcode.SUBTRACT, other, self)

    def __mul__(self, other: Operand) -> Expression:
        return Expression.apply(Opcode.MULTIPLY, self, other)

    def __rmul__(self, other: Operand) -> Expression:
        return Expression.apply(Opcode.MULTIPLY, other, self)

    def __truediv__(self, other: Operand) -> Expression:
        return Expression.apply(Opcode.DIVIDE, self, other)

    def __rtruediv__(self, other: Operand) -> Expression:
        return Expression.apply(Opcode.DIVIDE, other, self)

    def __floordiv__(self, other: Operand) -> Expression:
        return Expression.apply(Opcode.FLOOR_DIVIDE, self, other)

    def __mod__(self, other: Operand) -> Expression:
        return self - self // other * other

    def __neg__(self) -> Expression:
        return Expression.apply(Opcode.NEGATE, self)

    def __lshift__(self, other: Operand) -> Expression:
        return Expression.apply(Opcode.SHIFT_LEFT, self, other)

    def __rshift__(self, other: Operand) -> Expression:
        return Expression.apply(Opcode.SHIFT_RIGHT, self, other)

    def __and__(self, other: Operand) -> Expression:
        return Expression.apply(Opcode.AND if self.dtype is BOOL else Opcode.BIT_AND, self, other)

    def __or__(self, other: Operand) -> Expression:
        if self.dtype is BOOL:
            return ~(~self & ~coerce(other, BOOL))
        return Expression.apply(Opcode.BIT_OR, self, other)

    def __xor__(self, other: Operand) -> Expression:
        if self.dtype is BOOL:
            return ~self.equals(other)
        return Expression.apply(Opcode.BIT_XOR, self, other)

    def __invert__(self) -> Expression:
        return Expression.apply(Opcode.NOT, self)

    def __lt__(self, other: Operand) -> Expression:
        return Expression.apply(Opcode.LESS, self, other)

    def __le__(self, other: Operand) -> Expression:
        return Expression.apply(Opcode.LESS_EQUAL, self, other)

    def __gt__(self, other: Operand) -> Expression:
        return Expression.apply(Opcode.LESS, other, self)

    def __ge__(self, other: Operand) -> Expression:
        return Expression.apply(Opcode.LESS_EQUAL, other, self)

    def equals(self, other: Operand) -> Expression:
        return Expression.apply(Opcode.EQUAL, self, other)


Operand = Expression | int | float
Index = Expression | int
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_NOTHING: frozenset[Any] = frozenset()
_REMEMBERED = 2**15  # Results of each memoized function.


class _Entry(weakref.ref[Expression]):
    """In the table of nodes, which a WeakValueDictionary would make half as fast."""

    __slots__ = ("key",)
    key: Hashable


_interned: dict[Hashable, _Entry] = {}
_interning = threading.RLock()  # A node may die, and be dropped, while its thread holds this.


def _drop(entry: _Entry, table: dict[Hashable, _Entry] = _interned, lock: Any = _interning) -> None:
    with lock:
        if table.get(entry.key) is entry:
            del table[entry.key]


def memoized(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Not for arguments with loads in them, which would keep a model's weights alive."""
    return cast(Callable[Parameters, Result], functools.lru_cache(_REMEMBERED, True)(function))


def make(
    opcode: Opcode,
    dtype: DataType,
    operands: tuple[Expression, ...] = (),
    attribute: Any = None,
    lanes: int = 1,
) -> Expression:
    """The one node with these parts, unsimplified."""
    # As text, 0.0 differs from -0.0 and NaN equals itself.
    identity = attribute.hex() if type(attribute) is float else attribute
    key = (opcode, dtype, lanes, operands, identity)
    if (entry := _interned.get(key)) is not None and (node := entry()) is not None:
        return node
    node = Expression()
    node.opcode, node.dtype, node.lanes = opcode, dtype, lanes
    node.operands, node.attribute, node.bounds = operands, attribute, None
    node.rank = hash((int(opcode), _rank_of(identity), *[operand.rank for operand in operands]))
    node.variables, node.sources = _dependencies(node)
    node.is_constant = opcode is Opcode.CONSTANT
    entry = _Entry(node, _drop)
    entry.key = key
    with _interning:
        if (first := _interned.setdefault(key, entry)()) is not None:
            return first
        _interned[key] = entry
    return node


def _rank_of(attribute: Any) -> int:
    """Like `hash`, but the same in every process."""
    text = getattr(attribute, "name", None) or repr(attribute)
    return zlib.crc32(text.encode())


def _dependencies(node: Expression) -> tuple[frozenset[Expression], frozenset[Any]]:
    variables = sources = _NOTHING
    for operand in node.operands:
        if not operand.variables <= variables:
            variables = variables | operand.variables if variables else operand.variables
        if not operand.sources <= sources:
            sources = sources | operand.sources if sources else operand.sources
    if node.opcode is Opcode.VARIABLE:
        variables = frozenset([node])
    elif node.opcode is Opcode.REDUCE:
        variables = variables.difference(node.operands[1:])
    elif node.opcode in (Opcode.LOAD, Opcode.VECTOR_LOAD):
        sources = sources | {node.attribute}
    return variables, sources


def constant(value: Any, dtype: DataType = INDEX) -> Expression:
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return make(Opcode.CONSTANT, dtype, (), float(dtype.numpy.type(value)))
    return _integer(bool(value) if dtype is BOOL else int(value), dtype)


@memoized
def _integer(value: int, dtype: DataType) -> Expression:
    return make(Opcode.CONSTANT, dtype, (), value)


def coerce(value: Operand, dtype: DataType = INDEX) -> Expression:
    """An expression as it is, or a Python number as a constant of `dtype`."""
    return value if isinstance(value, Expression) else constant(value, dtype)


def variable(name: str, extent: Index) -> Expression:
    return make(Opcode.VARIABLE, INDEX, (), Variable(name, coerce(extent)))


def symbol(name: str, label: str, limit: int) -> Expression:
    """A size from 0 to `limit`."""
    return make(Opcode.SYMBOL, INDEX, (), Symbol(name, label, limit))


def walk(
    roots: Iterable[Expression], descend: Callable[[Expression], bool] | None = None
) -> Iterator[Expression]:
    """Each node once, operands first, skipping the operands of nodes that `descend` rejects."""
    seen: set[Expression] = set()
    parents: list[Expression] = []
    stack = [iter(roots)]
    while stack:
        for node in stack[-1]:
            if node not in seen:
                seen.add(node)
                if node.operands and (descend is None or descend(node)):
                    parents.append(node)
                    stack.append(iter(node.operands))
                    break
                yield node
        else:
            stack.pop()
            if parents:
                yield parents.pop()


def find(opcode: Opcode, *roots: Expression) -> list[Expression]:
    return [node for node in walk(roots) if node.opcode is opcode]


def symbols_in(*roots: Expression) -> list[Expression]:
    """The symbols that expressions depend on, those in the extents of variables included."""
    extents = [axis.extent for axis in find(Opcode.VARIABLE, *roots)]
    return find(Opcode.SYMBOL, *roots, *extents)


ZERO = constant(0)
ONE = constant(1)
TRUE = constant(True, BOOL)
FALSE = constant(False, BOOL)
