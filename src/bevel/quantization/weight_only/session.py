"""From the user's arguments to a model with narrow weights, one weight at a time."""

from __future__ import annotations

import math
import numbers
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx

from bevel.compiler.frontends.onnx import OnnxModel, structure
from bevel.compiler.frontends.onnx.reader import SMALLEST_HELD
from bevel.datafiles.images import Normalization
from bevel.errors import InputError, ModelError
from bevel.options import CompileOptions
from bevel.quantization.layers import matching
from bevel.quantization.onnx_opsets import at_opset
from bevel.quantization.onnx_preparation import Names, set_all
from bevel.quantization.weight_only import blocks, calibration
from bevel.quantization.weight_only.blocks import BlockFormat, Blocks
from bevel.quantization.weight_only.finding import Weight, WeightFinder, without_unread
from bevel.quantization.weight_only.gptq import Gptq
from bevel.quantization.weight_only.halves import Halves, halved
from bevel.quantization.weight_only.writing import WeightWriter
from bevel.results import KeptWeight, QuantizedWeight, WeightQuantization
from bevel.support.onnx_files import tensors_in
from bevel.support.progress import Progress
from bevel.support.types import Array

_BITS = {"4": 4, "8": 8, "fp16": 16}
_BLOCK_SIZES = (16, 32, 64, 128, 256)  # Those that ONNX Runtime has kernels for.
_USUAL_BLOCK_SIZE = 32
_OPSET_WITH_BLOCKS = 21
_COLUMNS_FOR_ERRORS = 128


@dataclass(frozen=True)
class WeightRequest:
    weights: object
    data: object = None
    normalization: Normalization = field(default_factory=Normalization)
    keep_float: str | Iterable[str] = ()
    block_size: int | None = None
    int8_activations: bool | None = None

    def __post_init__(self) -> None:
        if str(self.weights) not in _BITS:
            raise InputError(f"weights must be 8, 4 or 'fp16', not {self.weights!r}.")
        size = self.block_size
        if size is not None and not (isinstance(size, numbers.Integral) and size in _BLOCK_SIZES):
            raise InputError(f"the block size is 16, 32, 64, 128 or 256, not {size!r}.")
        if self.bits == 16 and (self.data is not None or size or self.int8_activations):
            raise InputError(
                "float16 weights are only rounded. Data, a block size and int8 activations go "
                "with weights of 8 or 4 bits."
            )
        if self.data is None and self.normalization.is_given:
            raise InputError("--mean and --std apply to images, and there is no data.")

    @property
    def bits(self) -> int:
        return _BITS[str(self.weights)]

    @property
    def weights_per_scale(self) -> int:
        return int(self.block_size or _USUAL_BLOCK_SIZE)

    @property
    def allows_int8(self) -> bool:
        """By default, where that adds next to nothing to the weights' own error."""
        return self.bits == 4 if self.int8_activations is None else bool(self.int8_activations)


def quantize_weights(
    original: OnnxModel, request: WeightRequest, options: CompileOptions, progress: Progress
) -> WeightQuantization:
    model = _prepared(original, request.bits)
    finder, names = WeightFinder(model), Names(model.proto.graph)
    kept = matching(request.keep_float, finder.names())
    weights, left = finder.cut_out(kept, lambda values: _refusal(values, request.bits), names)
    kept_weights = tuple(KeptWeight(name, model.bytes_of(one).size, why) for name, one, why in left)
    if not weights:
        raise ModelError(_nothing_to_quantize(kept_weights))
    before = _weight_bytes(model)
    session = _Session(model, request, len(weights), progress)
    count, skipped = session.calibrate(weights, options) if request.data is not None else (0, ())
    writer = WeightWriter(model, names, request.allows_int8)
    quantized = tuple(session.write(weight, writer) for weight in weights)
    writer.finish()
    without_unread(model.proto.graph)
    return WeightQuantization(
        precision="float16" if request.bits == 16 else f"int{request.bits}",
        block_size=None if request.bits == 16 else request.weights_per_scale,
        int8_activations=request.allows_int8,
        weights=quantized,
        kept=kept_weights,
        bytes_before=before,
        bytes_after=_weight_bytes(model),
        samples=count,
        skipped=skipped,
        _graph=model.proto,
        _contents=_contents_of(model),
        _sources=original.paths(),
    )


def _prepared(original: OnnxModel, bits: int) -> OnnxModel:
    """A copy with no functions, in running order, whose large tensors lie outside its proto."""
    model = original.with_outputs([])
    for tensor in tensors_in(model.proto):
        if tensor.data_type != onnx.TensorProto.STRING:
            contents = model.bytes_of(tensor)
            if contents.size < SMALLEST_HELD or tensor.data_location != tensor.EXTERNAL:
                model.hold(tensor, contents)
    proto = structure.without_functions(model.proto)
    constants = {one.name for one in proto.graph.initializer}
    set_all(proto.graph.input, [one for one in proto.graph.input if one.name not in constants])
    for graph in reversed(structure.all_graphs(proto.graph)):
        set_all(graph.node, structure.in_running_order(graph))
    proto.ir_version = max(proto.ir_version, 4 if bits == 16 else 10)
    return replace(model, proto=at_opset(proto, 0 if bits == 16 else _OPSET_WITH_BLOCKS))


def _refusal(values: Array, bits: int) -> str | None:
    if bits == 16 and values.itemsize == 2:
        return "it has 16 bits already"
    flat = values.reshape(1, -1)
    runs = (np.abs(flat[:, part], dtype=np.float64) for part in blocks.column_runs(flat, 2**16))
    largest = np.max([one.max() for one in runs])
    if not np.isfinite(largest):
        return "it holds NaN or infinity"
    # A step may lie a little beyond the largest weight.
    if largest > (65504 if values.dtype == np.float16 else float(np.finfo(np.float32).max)) / 2:
        return "its values are too near the limit of their type"
    return None


def _nothing_to_quantize(kept: Sequence[KeptWeight]) -> str:
    counts = Counter(one.reason for one in kept).most_common()
    reasons = "".join(f" For {count} of its tensors, {reason}." for reason, count in counts)
    return f"the model has no float weights of a GEMM, convolution or lookup to narrow.{reasons}"


def _weight_bytes(model: OnnxModel) -> int:
    tensors = tensors_in(model.proto)
    return sum(model.bytes_of(one).size for one in tensors if one.data_type != one.STRING)


def _contents_of(model: OnnxModel) -> dict[str, Array]:
    """Of the external tensors, by location. None is left in the source's files."""
    outside = [one for one in tensors_in(model.proto) if one.data_location == one.EXTERNAL]
    for tensor in outside:
        contents = model.bytes_of(tensor)
        model.hold(tensor, contents if contents.flags.writeable else contents.copy())
    return {one.external_data[0].value: model.bytes_of(one) for one in outside}


class _Session:
    def __init__(
        self, model: OnnxModel, request: WeightRequest, count: int, progress: Progress
    ) -> None:
        self._model, self._request, self._count, self._progress = model, request, count, progress
        self._results: dict[Weight, tuple[Blocks | Halves, str, float]] = {}
        self._done = 0

    def calibrate(
        self, weights: Sequence[Weight], options: CompileOptions
    ) -> tuple[int, tuple[str, ...]]:
        """Gives the number of samples, and the files that were none."""
        self._progress("reading the samples", 0, 1)
        request, options = self._request, options.on_host()
        with calibration.samples_for(
            self._model, weights, request.data, request.normalization, options
        ) as samples:
            calibration.calibrated(self._model, weights, samples, options, self._rounded)
            return len(samples), tuple(samples.skipped)

    def write(self, weight: Weight, writer: WeightWriter) -> QuantizedWeight:
        if self._request.bits == 16:
            matrix = self._next(weight)
            self._keep(weight, matrix, halved(matrix), None)
        elif weight not in self._results:
            self._rounded(weight, None)
        narrowed, method, error = self._results.pop(weight)
        operators = tuple(dict.fromkeys(use.node.op_type for use in weight.uses))
        size = writer.add(weight, narrowed)
        return QuantizedWeight(weight.name, operators, method, error, size)

    def _next(self, weight: Weight) -> Array:
        self._progress("quantizing weights", self._done, self._count)
        self._done += 1
        self._model.close_data_files()  # What has been read would count as this process's memory.
        return weight.read()

    def _rounded(self, weight: Weight, gptq: Gptq | None) -> Blocks:
        matrix = self._next(weight)
        scale_type = matrix.dtype if matrix.itemsize == 2 else np.dtype(np.float16)
        bits, size = self._request.bits, self._request.weights_per_scale
        format = BlockFormat(bits, size, scale_type).fitted_to(matrix)
        gptq = gptq if gptq and gptq.moments.is_usable else None
        result = gptq.rounded(matrix, format) if gptq else blocks.rounded(matrix, format)
        self._keep(weight, matrix, result, gptq)
        return result

    def _keep(
        self, weight: Weight, matrix: Array, result: Blocks | Halves, gptq: Gptq | None
    ) -> None:
        method = "GPTQ" if gptq else "rounding"
        self._results[weight] = result, method, _error_of(matrix, result, gptq)


def _error_of(matrix: Array, result: Blocks | Halves, gptq: Gptq | None) -> float:
    """From some of the columns."""
    columns = slice(None, None, math.ceil(matrix.shape[1] / _COLUMNS_FOR_ERRORS))
    exact = matrix[:, columns].astype(np.float64)
    lost, whole = (
        np.sum(one * (gptq.moments.hessian @ one if gptq else one))
        for one in (result.real(columns) - exact, exact)
    )
    return math.sqrt(max(lost, 0) / whole) if whole > 0 else 0.0
