"""Finds the layers of a float TFLite model, and writes it with TFLite's integer operators."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from bevel.compiler.frontends.tflite.records import (
    OperatorRecord,
    Subgraph,
    TensorRecord,
    TfliteModel,
)
from bevel.errors import ModelError
from bevel.quantization import weights as rounding
from bevel.quantization.layers import (
    FLOAT,
    FloatLayer,
    LayerWeights,
    Model,
    Scheme,
    is_moderate,
    refuse_integer,
)
from bevel.quantization.ranges import Grid

# The axes of the output's and the input's channels in the weights.
_WITH_WEIGHTS = {"CONV_2D": (0, 3), "DEPTHWISE_CONV_2D": (3, 0), "FULLY_CONNECTED": (0, 1)}
_KEEPING_SCALE = (
    "AVERAGE_POOL_2D", "DEPTH_TO_SPACE", "EXPAND_DIMS", "MAX_POOL_2D", "PAD", "REDUCE_MAX", "RELU6",
    "RESHAPE", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "SLICE", "SPACE_TO_DEPTH", "SQUEEZE",
    "STRIDED_SLICE", "TRANSPOSE",
)  # fmt: skip
_RESCALING = ("ADD", "CONCATENATION", "LEAKY_RELU", "MEAN", "MUL", "RELU", "SUB", "SUM")
# Their results have a set grid: that of 8 bits here, and steps of 2**-15 for 16.
_SET_GRIDS = {
    "LOGISTIC": Grid(2**-8, -128, 8),
    "SOFTMAX": Grid(2**-8, -128, 8),
    "TANH": Grid(2**-7, 0, 8),
}


class TfliteRewriter:
    def __init__(self, model: TfliteModel, has_integer_ends: bool) -> None:
        self._model = _with_float_weights(model)
        self.model: Model = self._model.with_outputs([])  # Layers go by their tensors' names.
        main = self._model.main
        self.names = {name for one in main.operators for name in (one.name, one.kind)}
        # A softmax's steps of 1/256 are too coarse for long rows. A sum before it may be a mask.
        softmaxes = [one for one in main.operators if one.kind == "SOFTMAX"]
        spared = [one for one in softmaxes if not (has_integer_ends and one.name in main.outputs)]
        scores = {one.inputs[0] for one in spared}
        spared += [
            one for one in main.operators if one.name in scores and one.kind in ("ADD", "SUB")
        ]
        names = {one.name for one in spared}
        layers = (_layer_of(one, main) for one in main.operators if one.name not in names)
        self.layers = list(filter(None, layers))

    def write(self, scheme: Scheme, *, for_report: bool = False) -> TfliteModel:
        writer, layers = (
            _TfliteWriter(self._model.main, scheme),
            {one.output: one for one in self.layers},
        )
        has_integer_ends = scheme.settings.has_integer_ends and not for_report
        for name in self._model.main.inputs if has_integer_ends else ():
            writer.make_input_integer(name)
        for operator in self._model.main.operators:
            layer = layers.get(operator.name)
            if layer and scheme.bits[layer] < FLOAT:
                writer.add_in_integers(operator, layer)
            else:
                writer.add_in_floats(operator)
        outputs = [*self._model.main.outputs, *(layers if for_report else ())]
        written = self._model.with_main(**writer.finish(outputs, has_integer_ends))
        return written.with_outputs([]) if for_report else written


def _with_float_weights(model: TfliteModel) -> TfliteModel:
    """Weights of float16 come through a DEQUANTIZE, and those of int8 may come as they are."""
    main = model.main
    if any(one.is_quantized and one.data is None for one in main.tensors.values()):
        raise ModelError("the model is quantized already. Start from the float model.")
    tensors, operators = dict(main.tensors), []
    for operator in main.operators:
        position = (
            0
            if operator.kind in ("DENSIFY", "DEQUANTIZE")
            else 1
            if operator.kind in _WITH_WEIGHTS
            else None
        )
        record = None if position is None else tensors[operator.inputs[position] or ""]
        if record and record.data is not None and not record.blocks:
            name, data = operator.name if position == 0 else record.name, record.data
            data = data.astype(record.dtype.numpy, copy=False)
            if record.is_quantized and record.scales is not None:
                after = (data.ndim - record.axis - 1) * (record.scales.size > 1)
                data = (data - np.float32(record.zero_point)) * record.scales.reshape(
                    -1, *[1] * after
                )
            tensors[name] = TensorRecord(name, "float32", record.shape, data)
            if position == 0:
                continue
        operators.append(operator)
    return model.with_main(tensors=tensors, operators=tuple(operators))


def _layer_of(operator: OperatorRecord, graph: Subgraph) -> FloatLayer | None:
    records = [graph.tensors[name] if name else None for name in operator.inputs]
    inputs = tuple(
        one.name for one in records if one and one.type == "float32" and one.data is None
    )
    if not inputs or len(operator.outputs) != 1 or graph.tensors[operator.name].type != "float32":
        return None
    layer = FloatLayer(operator.name, operator.kind, inputs, operator.name)
    if operator.kind not in _WITH_WEIGHTS:
        is_known = operator.kind in (*_KEEPING_SCALE, *_RESCALING, *_SET_GRIDS, "HARD_SWISH")
        constants = (one.data for one in records if one and one.type == "float32")
        if not is_known or not all(data is None or is_moderate(data) for data in constants):
            return None
        return replace(layer, keeps_scale=operator.kind in _KEEPING_SCALE)
    x, kernel, bias = [*records, None][:3]
    if not (x and kernel and inputs == (x.name,)) or kernel.data is None or kernel.blocks:
        return None
    axis, depth_axis = _WITH_WEIGHTS[operator.kind]
    is_flattened = operator.kind == "FULLY_CONNECTED" and x.shape[-1:] != kernel.shape[-1:]
    shift = None if bias is None or bias.data is None else bias.data.ravel()
    weights = LayerWeights(
        kernel.name, kernel.data, axis, None if is_flattened else depth_axis, -1, shift
    )
    return replace(layer, weights=weights)


class _TfliteWriter:
    """Each tensor has a version in floats, under its own name, and one on each grid in use."""

    def __init__(self, graph: Subgraph, scheme: Scheme) -> None:
        self._graph, self._scheme = graph, scheme
        self._tensors, self._operators = dict(graph.tensors), list[OperatorRecord]()
        self._versions: dict[tuple[str, Grid], str] = {}
        self._made_as: dict[str, Grid] = {}  # Those whose first version is in integers.
        self._inputs = {name: name for name in graph.inputs}
        self._dequantized: set[str] = set()

    def make_input_integer(self, name: str) -> None:
        if self._tensors[name].type == "float32":
            self._inputs[name] = self._result(
                name, self._scheme.grids.get(name) or refuse_integer(name)
            )

    def add_in_floats(self, operator: OperatorRecord) -> None:
        for name in filter(None, operator.inputs):
            self._in_floats(name)
        self._operators.append(operator)

    def add_in_integers(self, operator: OperatorRecord, layer: FloatLayer) -> None:
        grids = self._scheme.grids
        bits = max(grids[name].bits for name in layer.inputs)
        if bits == 16 and operator.kind == "HARD_SWISH":
            self.add_in_floats(operator)
            return
        read = {name: self._grid_to_read(name, bits) for name in layer.inputs}
        grid = self._result_grid(layer, read[layer.inputs[0]])
        inputs = [self._operand(name, read, bits) for name in operator.inputs]
        if layer.weights:
            inputs[1:] = self._weights(layer, read[layer.inputs[0]])
        self._operators.append(
            replace(operator, inputs=tuple(inputs), outputs=(self._result(layer.output, grid),))
        )

    def finish(self, outputs: list[str], has_integer_ends: bool) -> dict[str, object]:
        """Integer inputs and outputs swap names with their float versions."""
        swapped = {new: name for name, new in self._inputs.items()}
        for name in outputs:
            if has_integer_ends and self._tensors[name].type == "float32":
                swapped[self._versions[name, self._made_as.get(name) or refuse_integer(name)]] = (
                    name
                )
            else:
                self._in_floats(name)
        swapped |= {name: new for new, name in swapped.items()}

        def renamed(names: tuple[str | None, ...]) -> tuple[str | None, ...]:
            return tuple(name and swapped.get(name, name) for name in names)

        records = (
            replace(one, name=swapped.get(name, name)) for name, one in self._tensors.items()
        )
        operators = (
            replace(
                one, inputs=renamed(one.inputs), outputs=tuple(filter(None, renamed(one.outputs)))
            )
            for one in self._operators
        )
        return {
            "tensors": {one.name: one for one in records},
            "operators": tuple(operators),
            "outputs": tuple(dict.fromkeys(outputs)),
        }

    def _grid(self, name: str, bits: int) -> Grid:
        settings = self._scheme.settings
        return self._scheme.statistics[name].grid(bits, settings.method, settings.percentile)

    def _grid_to_read(self, name: str, bits: int) -> Grid:
        made = self._made_as.get(name)
        return made if made and made.bits == bits else self._grid(name, bits)

    def _result_grid(self, layer: FloatLayer, source: Grid) -> Grid:
        if layer.operator in _SET_GRIDS:
            return _SET_GRIDS[layer.operator] if source.bits == 8 else Grid(2**-15, 0, 16)
        if layer.keeps_scale:
            return source
        is_wide = layer.output in self._scheme.exact or self._scheme.grids[layer.output].bits == 16
        # Only a GEMM or a convolution can give more bits than it takes.
        return self._grid(layer.output, (16 if is_wide else 8) if layer.weights else source.bits)

    def _operand(self, name: str | None, read: dict[str, Grid], bits: int) -> str | None:
        record = self._tensors[name] if name else None
        if record is None or record.type != "float32":
            return name
        if record.data is None:
            return self._on_grid(record.name, read[record.name])
        grid = Grid.covering(
            float(record.data.min(initial=0)), float(record.data.max(initial=0)), bits
        )
        steps = np.clip(np.rint(record.data / grid.scale), *grid.limits) + grid.zero_point
        return self._add(_on(replace(record, data=np.asarray(steps, grid.dtype)), grid))

    def _weights(self, layer: FloatLayer, source: Grid) -> list[str]:
        assert layer.weights
        kernel, bias = rounding.with_bias(layer, self._scheme, source.scale)
        wide = bias.integers.astype(np.int64 if source.bits == 16 else np.int32)
        zero, name = np.zeros(1, np.int64), layer.weights.name
        return [
            self._add(
                TensorRecord(name, "int8", kernel.integers.shape, *kernel, zero, layer.weights.axis)
            ),
            self._add(TensorRecord(name, wide.dtype.name, wide.shape, wide)),
        ]

    def _result(self, name: str, grid: Grid) -> str:
        self._made_as[name] = grid
        self._versions[name, grid] = self._add(_on(self._tensors[name], grid))
        return self._versions[name, grid]

    def _on_grid(self, name: str, grid: Grid) -> str:
        if (name, grid) not in self._versions:
            made = self._made_as.get(name)
            self._versions[name, grid] = self._add(_on(self._tensors[name], grid))
            source = self._versions[name, made] if made else name
            self._operators.append(
                OperatorRecord("QUANTIZE", (source,), (self._versions[name, grid],))
            )
        return self._versions[name, grid]

    def _in_floats(self, name: str) -> None:
        if name in self._made_as and name not in self._dequantized:
            self._dequantized.add(name)
            source = self._versions[name, self._made_as[name]]
            self._operators.append(OperatorRecord("DEQUANTIZE", (source,), (name,)))

    def _add(self, record: TensorRecord) -> str:
        name = f"{record.name}/{record.type}"
        while name in self._tensors:
            name += "_"
        self._tensors[name] = replace(record, name=name)
        return name


def _on(record: TensorRecord, grid: Grid) -> TensorRecord:
    scales, zero_points = np.array([grid.scale], np.float32), np.array([grid.zero_point])
    return replace(record, type=grid.dtype.name, scales=scales, zero_points=zero_points)
