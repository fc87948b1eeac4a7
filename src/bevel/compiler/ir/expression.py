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
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple, NoReturn, ParamSpec, Protocol, Self, TypeVar, cast

import numpy as np

from bevel.compiler.ir.opcodes import Opcode as Opcode
from bevel.compiler.ir.opcodes import Reduction as Reduction
from bevel.support.system import system
from bevel.support.types import BOOL, INDEX, Array, DataType


class Source(Protocol):
    """What a load reads: a tensor in the graph, a buffer in loops."""

    @property
    def name(self) -> str: ...

    @property
    def dtype(self) -> DataType: ...


class Expression:
    """One node. `attribute` is whatever is not an operand; read it through the subclasses below."""

    __slots__ = (
        "__weakref__",
        "attribute",
        "bounds",
        "dtype",
        "is_constant",
        "lanes",
        "opcode",
        "opcodes",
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
    variables: frozenset[Variable]  # The free ones.
    sources: frozenset[Any]
    opcodes: int  # A bit for each that occurs in it, so that searches pass over the rest.
    bounds: tuple[int, int] | None  # Filled in by `index.bounds`.
    is_constant: bool

    @classmethod
    def of(cls, node: Expression) -> Self:
        """For a node that is known to be of this class."""
        if not isinstance(node, cls):
            raise TypeError(f"{node} is not a {cls.__name__}")
        return node

    @property
    def known(self) -> int | None:
        """The value of an integer constant, or None for any other expression."""
        return int(self.attribute) if self.is_constant and not self.dtype.is_float else None

    @property
    def extent(self) -> Expression:
        """Of a variable. It is here because axes, which may be ZERO, are plain expressions."""
        raise TypeError(f"{self} is not a variable")

    @property
    def spelling(self) -> str | None:
        """The target's C for this operation; see `arithmetic.spelled`."""
        return self.attribute if type(self.attribute) is str else None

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


_ATTRIBUTE: Any = vars(Expression)["attribute"]  # The slot itself, so that its alias is as fast.


def _field(name: str) -> Any:
    return property(attrgetter(f"attribute.{name}"))


def _operands(which: int | slice) -> Any:
    return property(lambda node: node.operands[which])


class _Name(NamedTuple):
    name: str
    detail: Any
    label: str = ""


class Constant(Expression):
    __slots__ = ()
    value: int | float = _ATTRIBUTE
    integer: int = _ATTRIBUTE  # The same, where the type is known to be an integer's.

    @property
    def array(self) -> Array:
        return np.array(self.value, self.dtype.numpy)


class Identifier(Expression):
    __slots__ = ()
    name: str = _field("name")  # Made by Bevel, and safe in C.


class Symbol(Identifier):
    __slots__ = ()
    label: str = _field("label")  # The user's text.
    limit: int = _field("detail")


class Variable(Identifier):
    __slots__ = ()
    extent: Expression = _field("detail")  # How many values it takes.


class Local(Identifier):
    __slots__ = ()
    is_nonnegative: bool = _field("detail")


class Sum(Expression):
    __slots__ = ()
    coefficients: tuple[int, ...] = _ATTRIBUTE  # One for each operand.


class Access(Expression):
    """A load of a scalar or of a vector: 0 where the guard is false, and then nothing is read."""

    __slots__ = ()
    source: Source = _ATTRIBUTE  # `graph.tensor_of` and `loops.buffer_of` give it its own type.
    guard: Expression = _operands(0)
    offset: Expression = _operands(1)  # In loops, where sources are flat.


class Load(Access):
    __slots__ = ()
    indices: tuple[Expression, ...] = _operands(slice(1, None))


class VectorLoad(Access):
    __slots__ = ()
    count: Expression = _operands(2)  # The lanes from this one on are 0.


class Reduce(Expression):
    __slots__ = ()
    kind: Reduction = _ATTRIBUTE
    term: Expression = _operands(0)
    axes: tuple[Variable, ...] = _operands(slice(1, None))


class Lane(Expression):
    __slots__ = ()
    position: int = _ATTRIBUTE


class Shuffle(Expression):
    """Lanes of two vectors, which are counted through the first and then through the second."""

    __slots__ = ()
    positions: tuple[int | None, ...] = _ATTRIBUTE  # None where any value will do.


_CLASSES: dict[Opcode, type[Expression]] = dict.fromkeys(Opcode, Expression) | {
    Opcode.CONSTANT: Constant,
    Opcode.SYMBOL: Symbol,
    Opcode.VARIABLE: Variable,
    Opcode.LOCAL: Local,
    Opcode.SUM: Sum,
    Opcode.LOAD: Load,
    Opcode.VECTOR_LOAD: VectorLoad,
    Opcode.REDUCE: Reduce,
    Opcode.LANE: Lane,
    Opcode.SHUFFLE: Shuffle,
}
_OPCODES = {
    view: sum(1 << opcode for opcode, kind in _CLASSES.items() if issubclass(kind, view))
    for view in {*_CLASSES.values(), Access, Identifier}
}

Operand = Expression | int | float
Index = Expression | int
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
View = TypeVar("View", bound=Expression)

_NOTHING: frozenset[Any] = frozenset()
_REMEMBERED = 2**15  # Results of each memoized function.


class _Entry(weakref.ref[Expression]):
    """In the table of nodes, which a WeakValueDictionary would make half as fast."""

    __slots__ = ("key",)
    key: Hashable


_interned: dict[Hashable, _Entry] = {}
_interning = threading.RLock()  # A node may die, and be dropped, while its thread holds this.
# No other thread may hold it then.
system.at_fork(
    before=_interning.acquire,
    after_in_parent=_interning.release,
    after_in_child=_interning.release,
)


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
    kind = _CLASSES[opcode]
    node = kind()
    node.opcode, node.dtype, node.lanes = opcode, dtype, lanes
    node.operands, node.attribute, node.bounds = operands, attribute, None
    own_rank = _RANK_OF_NONE if attribute is None else _rank_of(identity)
    node.rank = hash((int(opcode), own_rank, *[operand.rank for operand in operands]))
    node.variables, node.sources, node.opcodes = _contents(node)
    node.is_constant = kind is Constant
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


_RANK_OF_NONE = _rank_of(None)


def _contents(node: Expression) -> tuple[frozenset[Variable], frozenset[Any], int]:
    variables = sources = _NOTHING
    opcodes = 1 << node.opcode
    for operand in node.operands:
        opcodes |= operand.opcodes
        if not (more := operand.variables) <= variables:
            variables = variables | more if variables else more
        if not (more := operand.sources) <= sources:
            sources = sources | more if sources else more
    if type(node) is Variable:
        variables = frozenset([node])
    elif type(node) is Reduce:
        variables = variables.difference(node.axes)
    elif isinstance(node, Access):
        sources = sources | {node.source}
    return variables, sources, opcodes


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
    return make(Opcode.VARIABLE, INDEX, (), _Name(name, coerce(extent)))


def symbol(name: str, label: str, limit: int) -> Expression:
    """A size from 0 to `limit`."""
    return make(Opcode.SYMBOL, INDEX, (), _Name(name, limit, label))


def local(
    name: str, dtype: DataType, lanes: int = 1, *, is_nonnegative: bool = False
) -> Expression:
    return make(Opcode.LOCAL, dtype, (), _Name(name, is_nonnegative), lanes)


def walk(
    roots: Iterable[Expression], descend: Callable[[Expression], bool] | None = None
) -> Iterator[Expression]:
    """Each node once, operands first, skipping the operands of nodes that `descend` rejects."""
    seen: set[Expression] = set()
    stack: list[tuple[Expression, Iterator[Expression]]] = []  # Parents, with their later siblings.
    pending = iter(roots)
    while True:
        for node in pending:
            if node not in seen:
                seen.add(node)
                if (operands := node.operands) and (descend is None or descend(node)):
                    stack.append((node, pending))
                    pending = iter(operands)
                    break
                yield node
        else:
            if not stack:
                return
            node, pending = stack.pop()
            yield node


def holding(roots: Iterable[Expression], opcodes: int) -> list[Expression]:
    """As `walk`, but only the nodes in which one of these `Expression.opcodes` occurs."""
    found: dict[Expression, None] = {}
    stack: list[tuple[Expression, Iterator[Expression]]] = []
    pending = iter(roots)
    while True:
        for node in pending:
            if node.opcodes & opcodes and node not in found:
                stack.append((node, pending))
                pending = iter(node.operands)
                break
        else:
            if not stack:
                return list(found)
            node, pending = stack.pop()
            found[node] = None


def find(opcode: Opcode, *roots: Expression) -> list[Expression]:
    return [node for node in holding(roots, 1 << opcode) if node.opcode is opcode]


def find_all(view: type[View], *roots: Expression) -> list[View]:
    """Such as all loads or all variables, operands first."""
    return [node for node in holding(roots, _OPCODES[view]) if isinstance(node, view)]


def symbols_in(*roots: Expression) -> list[Symbol]:
    """The symbols that expressions depend on, those in the extents of variables included."""
    extents = [axis.extent for axis in find_all(Variable, *roots)]
    return find_all(Symbol, *roots, *extents)


ZERO = constant(0)
ONE = constant(1)
TRUE = constant(True, BOOL)
FALSE = constant(False, BOOL)
