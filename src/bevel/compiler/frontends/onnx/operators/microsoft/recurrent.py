"""The LSTM that ONNX Runtime's dynamic quantizer writes."""

from __future__ import annotations

from bevel.compiler.frontends.onnx.call import OnnxCall, operator
from bevel.compiler.frontends.onnx.operators.microsoft.quantized import float_matmul
from bevel.compiler.frontends.onnx.operators.quantization import quantized_dynamically
from bevel.compiler.frontends.onnx.operators.recurrent import recurrence
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops import movement


@operator("com.microsoft.DynamicQuantizeLSTM")
def _lstm(call: OnnxCall) -> list[Tensor]:
    """The inputs of all steps share one range, and the state has a new one at each step."""

    def multiply(x: Tensor, direction: int, position: int) -> Tensor:
        operands = [call[at] for at in (position, 6 + 2 * position, 7 + 2 * position)]
        for one in operands[1:]:
            call.builder.require_same_shape(one.shape[:1], operands[0].shape[:1])
        weights = (movement.pick(call.builder, one, 0, direction) for one in operands)
        product = float_matmul(call, [*quantized_dynamically(call, x)], [*weights])
        return call.scope.integers.real(product)

    return recurrence(call, "LSTM", multiply)
