"""What a large batch costs, for each image and in memory."""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import onnx

import bevel
from bench import models
from bench.ratios import Ratio, steady

_BATCH = 64


def _with_batch(model: onnx.ModelProto, batch: int) -> onnx.ModelProto:
    """The export has its batch in its inputs and outputs, and in the shape that flattens."""
    graph = model.graph
    del graph.value_info[:]
    for value in (*graph.input, *graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = batch
    shapes = {node.input[1] for node in graph.node if node.op_type == "Reshape"}
    for tensor in (one for one in graph.initializer if one.name in shapes):
        tensor.CopyFrom(onnx.numpy_helper.from_array(np.int64([batch, -1]), tensor.name))
    return model


def _layer_by_layer(model: onnx.ModelProto) -> int:
    """The most bytes that one convolution reads and writes, weights aside."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    sizes = {
        value.name: 4 * math.prod(size.dim_value for size in value.type.tensor_type.shape.dim)
        for value in (*graph.input, *graph.value_info)
    }
    convolutions = (node for node in graph.node if node.op_type == "Conv")
    return max(sizes[node.input[0]] + sizes[node.output[0]] for node in convolutions)


def _per_image(many: bevel.Model, one: bevel.Model, rounds: int) -> list[Ratio]:
    turns = [
        (many.benchmark(repeat=1).median / _BATCH, one.benchmark(repeat=9).median)
        for _ in range(rounds)
    ]
    return [Ratio(*zip(*turns, strict=True))]


def of_vgg16(threads: Sequence[int], rounds: int) -> Iterator[tuple[str, str]]:
    path = models.path_of("vgg16")
    single, model = bevel.compile(path), _with_batch(onnx.load(path), _BATCH)
    batched = bevel.compile(model)
    for count in threads:
        with bevel.load(single, threads=count) as one, bevel.load(batched, threads=count) as many:
            (ratio,) = steady(functools.partial(_per_image, many, one, rounds))
        yield f"time for each image at batch {_BATCH} over batch 1, threads {count}", str(ratio)
    ours, plain = batched.manifest.typical_arena_bytes, _layer_by_layer(model)
    yield "arena, against layer by layer", f"{ours / 1e6:.0f} MB against {plain / 1e6:,.0f} MB"
