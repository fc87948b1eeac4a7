"""The operations of the expression language, and the kinds of reduction."""

from enum import Enum, IntEnum, auto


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
    # From float to integer it truncates, and is defined only in range.
    # Halves are cast only to and from float32.
    CAST = auto()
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
    LOAD = auto()  # (guard, *indices)
    REDUCE = auto()  # (term, *variables)
    # Vectors, in loops only.
    BROADCAST = auto()
    VECTOR = auto()  # One operand for each lane.
    LANE = auto()
    VECTOR_LOAD = auto()  # (guard, offset, count)
    DOT_ADD = auto()  # (left, right, sums); see `encodings.Dot`.
    # Ranks depend on these numbers, and the order of terms on ranks, so new operations go last.
    # (x, low, high): a float32 to the nearest int32 in a constant range within 2**22. Halves go to
    # the even one, and NaN to `low`.
    ROUND_WITHIN = auto()
    MULTIPLY_HIGH = auto()  # Of int32: the product over 2**31, halves up. Not for two of the least.
    SINE = auto()  # Written out by `elementary`.
    COSINE = auto()
    SHUFFLE = auto()  # (left, right); see `Shuffle`.
    SHUFFLE_BYTES = auto()  # Only ever spelled; see `InstructionSet.shuffle_bytes`.
    SHORTCUT = auto()  # (condition, quick, general); see `arithmetic.shortcut`.
    SIGMOID = auto()  # Written out by `elementary`.
    PACK = auto()  # Only ever spelled; see `InstructionSet.pack`.


class Reduction(Enum):
    SUM = "sum"
    PRODUCT = "product"
    MAXIMUM = "maximum"
    MINIMUM = "minimum"
    PEAK = "peak"  # A maximum that passes over NaN, which makes it one instruction.
