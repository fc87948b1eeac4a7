"""Complex tensors, which are real ones with a last axis for the two parts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from bevel.compiler.frontends.tflite.call import Converter, TfliteCall, Value, results_of
from bevel.compiler.frontends.tflite.records import COMPLEX, TensorRecord
from bevel.compiler.ir.arithmetic import select
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops import movement
from bevel.errors import UnsupportedError

# These know of the last axis, or hand their operands on whole.
_AWARE = (
    "CAST", "COMPLEX_ABS", "IF", "IMAG", "MUL", "REAL", "STABLEHLO_CASE", "STABLEHLO_COMPOSITE",
    "WHILE",
)  # fmt: skip
# These do the same to each part.
_BY_PARTS = (
    "ADD", "BATCH_TO_SPACE_ND", "BROADCAST_TO", "CONCATENATION", "DILATE", "DYNAMIC_UPDATE_SLICE",
    "EXPAND_DIMS", "FILL", "GATHER", "GATHER_ND", "MATRIX_DIAG", "MATRIX_SET_DIAG", "MIRROR_PAD",
    "PACK", "PAD", "PADV2", "RANK", "RESHAPE", "REVERSE_V2", "SELECT", "SELECT_V2", "SHAPE",
    "SLICE", "SPACE_TO_BATCH_ND", "SPLIT", "SPLIT_V", "SQUEEZE", "STRIDED_SLICE", "SUB", "TILE",
    "TRANSPOSE", "UNPACK", "ZEROS_LIKE",
)  # fmt: skip


def convert(call: TfliteCall, converter: Converter) -> Sequence[Tensor]:
    """For an operator with a complex input."""
    if call.operator in _AWARE:
        return results_of(converter(call))
    if call.operator not in _BY_PARTS:
        raise UnsupportedError("it is not supported for complex numbers")
    parts = (results_of(converter(_of_part(call, part))) for part in (0, 1))
    return [
        _joined(call, real, imaginary) if record.is_complex else real
        for record, real, imaginary in zip(call.outputs, *parts, strict=True)
    ]


def _of_part(call: TfliteCall, part: int) -> TfliteCall:
    def picked(value: Value) -> Value:
        x, record = value
        if not record.is_complex:
            return value
        return Value(movement.pick(call.builder, x, x.rank - 1, part), _real(record))

    return call.altered(picked, [_real(one) for one in call.outputs])


def _real(record: TensorRecord) -> TensorRecord:
    return replace(record, type=COMPLEX[record.type]) if record.is_complex else record


def _joined(call: TfliteCall, real: Tensor, imaginary: Tensor) -> Tensor:
    return call.builder.compute(
        [*real.shape, 2], lambda at: select(at[-1] < 1, real[at[:-1]], imaginary[at[:-1]])
    )
