"""The LSTM that ONNX Runtime's dynamic quantizer writes."""

from __future__ import annotations

from bevel.frontends.onnx.call import Call, operator
from bevel.frontends.onnx.operators.microsoft.quantised import float_product
from bevel.frontends.onnx.operators.quantisation import quantised_dynamically
from bevel.frontends.onnx.operators.recurrent import recurrence
from bevel.ir.graph import Tensor
from bevel.ops import movement


@operator("com.microsoft.DynamicQuantizeLSTM")
def _lstm(call: Call) -> list[Tensor]:
    """The inputs of all steps share one range, and the state has a new one at each step."""

    def multiply(x: Tensor, direction: int, position: int) -> Tensor:
        operands = [call[at] for at in (position, 6 + 2 * position, 7 + 2 * position)]
        for one in operands[1:]:
            call.builder.require_same_shape(one.shape[:1], operands[0].shape[:1])
        weights = (movement.pick(call.builder, one, 0, direction) for one in operands)
        product = float_product(call, [*quantised_dynamically(call, x)], [*weights])
        return call.scope.integers.real(product)

    return recurrence(call, "LSTM", multiply)
