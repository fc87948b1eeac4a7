"""The index simplifier.

An index is kept as a polynomial with integer coefficients, whose atoms are variables, symbols,
floor divisions, minima and so on. There is no remainder: `a % b` is `a - b * (a // b)`. So the
pieces that a reshape cuts an index into cancel by plain algebra when they are put together again,
whatever the dimensions are. Divisors are positive wherever a result is used.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from bevel.compiler.ir.expression import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Constant,
    Expression,
    Index,
    Local,
    Opcode,
    Sum,
    Symbol,
    Variable,
    coerce,
    constant,
    make,
    memoized,
)
from bevel.support.types import BOOL, INDEX

# Maps each monomial to its coefficient. The constant part is the coefficient of ONE.
Terms = dict[Expression, int]

_UNBOUNDED = (-(2**63), 2**63 - 1)
_LARGEST_DIVISOR = 2**60  # Generated code divides in 64 bits.
_PROOF_DEPTH = 6


def terms_of(index: Expression) -> Terms:
    if type(index) is Sum:
        return dict(zip(index.operands, index.coefficients, strict=True))
    if type(index) is Constant:
        return {ONE: index.integer} if index.integer else {}
    return {index: 1}


def from_terms(terms: Terms) -> Expression:
    monomials = [monomial for monomial, coefficient in terms.items() if coefficient]
    if not monomials:
        return ZERO
    if len(monomials) == 1:
        if monomials[0] is ONE:
            return constant(terms[ONE])
        if terms[monomials[0]] == 1:
            return monomials[0]
    monomials.sort(key=lambda term: (term is ONE, terms[term] < 0, -abs(terms[term]), term.rank))
    return make(Opcode.SUM, INDEX, tuple(monomials), tuple(terms[term] for term in monomials))


def factors_of(monomial: Expression) -> tuple[Expression, ...]:
    if monomial is ONE:
        return ()
    return monomial.operands if monomial.opcode is Opcode.PRODUCT else (monomial,)


def _monomial(factors: Iterable[Expression]) -> Expression:
    ordered = tuple(sorted(factors, key=lambda factor: factor.rank))
    if len(ordered) > 1:
        return make(Opcode.PRODUCT, INDEX, ordered)
    return ordered[0] if ordered else ONE


def combine(parts: Iterable[tuple[Expression, int]]) -> Expression:
    """The sum of each index times its integer weight."""
    total: Terms = {}
    for index, weight in parts:
        if type(index) is Constant:
            total[ONE] = total.get(ONE, 0) + index.integer * weight
        elif type(index) is Sum:
            for monomial, coefficient in zip(index.operands, index.coefficients, strict=True):
                total[monomial] = total.get(monomial, 0) + coefficient * weight
        else:
            total[index] = total.get(index, 0) + weight
    return from_terms(total)


def multiply(left: Expression, right: Expression) -> Expression:
    if type(right) is Constant:
        return combine([(left, right.integer)])
    total: Terms = {}
    for first, first_coefficient in terms_of(left).items():
        for second, second_coefficient in terms_of(right).items():
            monomial = _monomial(factors_of(first) + factors_of(second))
            total[monomial] = total.get(monomial, 0) + first_coefficient * second_coefficient
    return from_terms(total)


def product(indices: Iterable[Index]) -> Expression:
    result = ONE
    for index in indices:
        result *= index
    return result


def floor_divide(dividend: Expression, divisor: Expression) -> Expression:
    if divisor is ONE:
        return dividend
    if type(divisor) is Constant and divisor.integer <= 0:
        return ZERO  # The size of an empty tensor: nothing uses the result.
    quotient, rest = _divide_polynomial(dividend, divisor)
    if rest is ZERO or (type(rest) is Variable and rest.extent is divisor):
        return quotient
    if is_nonnegative(rest) and is_nonnegative(divisor - 1 - rest):
        return quotient
    if type(divisor) is Constant:
        return quotient + _divide_by_constant(rest, divisor.integer)
    if len(terms_of(divisor)) > 1:  # A partial quotient would only make the rest longer.
        quotient, rest = ZERO, dividend
    return quotient + make(Opcode.FLOOR_DIVIDE, INDEX, (rest, divisor))


def ceiling_divide(dividend: Index, divisor: Index) -> Expression:
    return (coerce(dividend) + divisor - 1) // divisor


def _divide_polynomial(dividend: Expression, divisor: Expression) -> tuple[Expression, Expression]:
    """Some quotient and rest for which `dividend = quotient * divisor + rest`."""
    divisor_terms = terms_of(divisor)
    leading = max(divisor_terms, key=lambda term: (len(factors_of(term)), term.rank))
    needed = Counter(factors_of(leading))
    quotient: Terms = {}
    for monomial, coefficient in terms_of(dividend).items():
        if coefficient % divisor_terms[leading] and monomial is not ONE:
            continue
        present = Counter(factors_of(monomial))
        if needed <= present:
            others = _monomial((present - needed).elements())
            quotient[others] = coefficient // divisor_terms[leading]
    whole = from_terms(quotient)
    return whole, dividend - multiply(whole, divisor)


def _divide_by_constant(dividend: Expression, divisor: int) -> Expression:
    low, high = bounds(dividend)
    if low // divisor == high // divisor:
        return constant(low // divisor)
    coarse, factor = _drop_fine_part(dividend, divisor)
    if factor > 1:
        return coarse // (divisor // factor)
    terms = terms_of(dividend)
    offset = terms.pop(ONE, 0)
    (inner, coefficient), *others = terms.items()
    if not others and coefficient == 1 and inner.opcode is Opcode.FLOOR_DIVIDE:
        numerator, denominator = inner.operands
        if type(denominator) is Constant and denominator.integer * divisor <= _LARGEST_DIVISOR:
            return (numerator + denominator * offset) // (denominator * divisor)
    return make(Opcode.FLOOR_DIVIDE, INDEX, (dividend, constant(divisor)))


def _drop_fine_part(index: Expression, multiple: int) -> tuple[Expression, int]:
    """`index // factor` and the largest factor of `multiple` for which that needs no division.

    This is what makes `(8 * step + lane) // 64` and `8 * step + lane < 64` the same in all lanes.
    """
    terms = terms_of(index)
    offset = terms.pop(ONE, 0)
    ordered = sorted(terms.items(), key=lambda term: -abs(term[1]))
    factor = multiple
    for count, (_, coefficient) in enumerate(ordered, 1):
        factor = math.gcd(factor, coefficient)
        if factor == 1:
            break
        low, high = bounds(from_terms({**dict(ordered[count:]), ONE: offset}))
        if low // factor == high // factor:
            coarse = {monomial: weight // factor for monomial, weight in ordered[:count]}
            return from_terms({**coarse, ONE: low // factor}), factor
    return index, 1


def minimum(left: Expression, right: Expression) -> Expression:
    return _extreme(Opcode.MINIMUM, left, right)


def maximum(left: Expression, right: Expression) -> Expression:
    return _extreme(Opcode.MAXIMUM, left, right)


def _extreme(opcode: Opcode, left: Expression, right: Expression) -> Expression:
    for smaller, larger in (left, right), (right, left):
        if is_nonnegative(larger - smaller):
            return smaller if opcode is Opcode.MINIMUM else larger
    ordered = sorted((left, right), key=lambda index: (index.is_constant, index.rank))
    return make(opcode, INDEX, tuple(ordered))


def nonnegative(index: Expression) -> Expression:
    """The condition `index >= 0`, which every order between indices is reduced to."""
    if is_nonnegative(index):
        return TRUE
    if is_nonnegative(-1 - index):
        return FALSE
    return make(Opcode.NONNEGATIVE, BOOL, (_drop_fine_part(index, 0)[0],))


def equal(left: Expression, right: Expression) -> Expression:
    if left is right:
        return TRUE
    if is_nonnegative(left - right - 1) or is_nonnegative(right - left - 1):
        return FALSE
    return make(Opcode.EQUAL, BOOL, (left, right))


def bounds(index: Expression) -> tuple[int, int]:
    """The least and the greatest value, or wider."""
    if index.bounds is None:
        index.bounds = _find_bounds(index)
    return index.bounds


def _find_bounds(index: Expression) -> tuple[int, int]:
    if type(index) is Sum:
        return _bounds_of_sum(index)
    match index:
        case Constant():
            return index.integer, index.integer
        case Symbol():
            return 0, index.limit
        case Variable():
            return 0, max(bounds(index.extent)[1] - 1, 0)
        case Local() if index.is_nonnegative:
            return 0, _UNBOUNDED[1]
    return _bounds_of_operation(index)


def _bounds_of_operation(index: Expression) -> tuple[int, int]:
    match index.opcode:
        case Opcode.PRODUCT:
            low = high = 1
            for factor in index.operands:
                corners = [one * other for one in (low, high) for other in bounds(factor)]
                low, high = min(corners), max(corners)
            return low, high
        case Opcode.FLOOR_DIVIDE:
            dividend, divisor = map(bounds, index.operands)
            corners = [one // max(other, 1) for one in dividend for other in divisor]
            return min(corners), max(corners)
        case Opcode.MINIMUM | Opcode.MAXIMUM:
            choose = min if index.opcode is Opcode.MINIMUM else max
            lows, highs = zip(*map(bounds, index.operands), strict=True)
            return choose(lows), choose(highs)
        case Opcode.SELECT:
            lows, highs = zip(*map(bounds, index.operands[1:]), strict=True)
            return min(lows), max(highs)
        case Opcode.CAPPED_PRODUCT:
            return 0, _UNBOUNDED[1]
    return _UNBOUNDED


def _bounds_of_sum(index: Expression) -> tuple[int, int]:
    terms = terms_of(index)
    spans = [_scaled(bounds(term), coefficient) for term, coefficient in terms.items()]
    low, high = sum(span[0] for span in spans), sum(span[1] for span in spans)
    # A sum that holds a remainder is far narrower than its terms suggest.
    for term, coefficient in terms.items():
        if term.opcode is Opcode.FLOOR_DIVIDE and (divisor := term.operands[1].known):
            weight, misfit = divmod(-coefficient, divisor)
            rest = combine([(index, 1), (term, -coefficient), (term.operands[0], -weight)])
            if not misfit and len(terms_of(rest)) < len(terms):
                remainder = _scaled((0, divisor - 1), weight)
                low = max(low, bounds(rest)[0] + remainder[0])
                high = min(high, bounds(rest)[1] + remainder[1])
                break
    return low, max(low, high)


def _scaled(span: tuple[int, int], weight: int) -> tuple[int, int]:
    low, high = span[0] * weight, span[1] * weight
    return (low, high) if weight >= 0 else (high, low)


def is_nonnegative(index: Expression, depth: int = _PROOF_DEPTH) -> bool:
    """Whether `index >= 0` can be proved. Unlike `bounds`, this knows that `i < n` for any `n`."""
    low, high = bounds(index)
    if low >= 0 or high < 0 or depth == 0:
        return low >= 0
    return (_prove_nonnegative if index.sources else _recall_proof)(index, depth)


def _prove_nonnegative(index: Expression, depth: int) -> bool:
    for monomial, coefficient in terms_of(index).items():
        factors = factors_of(monomial)
        for position, atom in enumerate(factors):
            limits = _limits(atom, upper=coefficient < 0)
            others = _monomial(factors[:position] + factors[position + 1 :]) if limits else ONE
            if limits and bounds(others)[0] >= 0:
                return any(
                    is_nonnegative(index + (limit - atom) * others * coefficient, depth - 1)
                    for limit in limits
                )
    return False


_recall_proof = memoized(_prove_nonnegative)


def _limits(atom: Expression, *, upper: bool) -> Sequence[Expression]:
    """Simpler expressions that are each at least (or at most) `atom`."""
    if atom.opcode is (Opcode.MINIMUM if upper else Opcode.MAXIMUM):
        return atom.operands
    if upper and type(atom) is Variable and not atom.extent.is_constant:
        return [atom.extent - 1]
    return []


def stride_along(index: Expression, axis: Expression) -> Expression | None:
    """How far `index` moves for a step of `axis`, or None where that is not always the same."""
    stride: Terms = {}
    for monomial, coefficient in terms_of(index).items():
        if axis in monomial.variables:
            others = [factor for factor in factors_of(monomial) if factor is not axis]
            rest = _monomial(others)
            if len(others) != len(factors_of(monomial)) - 1 or rest.variables:
                return None
            stride[rest] = coefficient
    return from_terms(stride)


def flatten(indices: Sequence[Expression], extents: Sequence[Expression]) -> Expression:
    """The row-major position of `indices`."""
    position = ZERO
    for index, extent in zip(indices, extents, strict=True):
        position = position * extent + index
    return position


def unflatten(position: Expression, extents: Sequence[Expression]) -> list[Expression]:
    """The indices at a row-major position that lies within `extents`."""
    indices = []
    above = ZERO
    for axis, extent in enumerate(extents):
        is_trivial = extent is ONE
        quotient = above if is_trivial else position // product(extents[axis + 1 :])
        indices.append(quotient - above * extent)
        above = quotient
    return indices
