"""Takes the samples through the model, and rounds each weight by GPTQ when they come to it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
from onnx import helper

from bevel.artifact.shapes import with_names
from bevel.compiler.frontends.onnx import OnnxModel, structure
from bevel.compiler.lowering.description import interface_of
from bevel.compiler.pipeline import Pipeline
from bevel.datafiles.images import Normalization
from bevel.datafiles.samples import Samples
from bevel.errors import InputError, UnsupportedError
from bevel.options import CompileOptions
from bevel.quantization.measuring import loaded
from bevel.quantization.onnx_preparation import attributes_of
from bevel.quantization.weight_only.blocks import Blocks
from bevel.quantization.weight_only.finding import Use, Weight, without_unread
from bevel.quantization.weight_only.gptq import Gptq, Moments
from bevel.quantization.weight_only.spools import Pair
from bevel.quantization.weight_only.stages import Stages, declared
from bevel.support.machine import require_memory
from bevel.support.types import Array

_MOST_IN_PATCHES = 2**24  # Elements, from one sample.
_LEAST_ROWS = 256  # For one update of the moments to be worth going through them.
_BYTES_PER_MOMENT = 32  # Two sums, and the copies in float64 that factoring takes.


@contextmanager
def samples_for(
    model: OnnxModel,
    weights: Sequence[Weight],
    data: object,
    normalization: Normalization,
    options: CompileOptions,
) -> Iterator[Samples]:
    """The compiler sees the whole model, with its weights as inputs, and refuses what it must."""
    hollow, inputs = model.with_outputs([]), {one.name: one for one in model.proto.graph.input}
    shapes, typical = (with_names(one, inputs) for one in (options.shapes, options.typical_shapes))
    options = replace(options, shapes=shapes, typical_shapes=typical)
    uses = {use.name: use for weight in weights for use in weight.uses}
    hollow.proto.graph.input.extend(
        declared(name, _type_of(use), use.shape) for name, use in uses.items()
    )
    without_unread(hollow.proto.graph)
    interface = interface_of(Pipeline(options).optimize(hollow))
    if name := next(iter(interface.input_forms), None):
        raise UnsupportedError(
            f"GPTQ needs plain tensors as inputs, and {name!r} is none. Leave out the data."
        )
    own = tuple(one for one in interface.inputs if one.name not in uses)
    with closing(Samples(data, replace(interface, inputs=own), normalization)) as samples:
        yield samples


def calibrated(
    model: OnnxModel,
    weights: Sequence[Weight],
    samples: Samples,
    options: CompileOptions,
    rounded: Callable[[Weight, Gptq | None], Blocks],
) -> None:
    """Calls `rounded` for each weight that the samples reach, in running order."""
    owners = {use.name: (weight, use) for weight in weights for use in weight.uses}
    results: dict[Weight, Blocks] = {}

    def operand(weight: Weight, use: Use) -> Pair:
        """One that waits for a later reader's inputs stays in float meanwhile."""
        if weight not in results and not any(map(_has_inputs, weight.uses)):
            results[weight] = rounded(weight, None)
        exact = _as_operand(weight.read(), use)
        return exact, _as_operand(results[weight].real(), use) if weight in results else exact

    operands = {name: functools.partial(operand, *owner) for name, owner in owners.items()}
    load = functools.partial(loaded, options=replace(options, shapes={}, typical_shapes={}))
    with closing(Stages(model, operands, samples, load)) as stages:
        latest: dict[object, Gptq] = {}  # Queries, keys and values often have one input.
        for node in stages.nodes():
            weight, use = owners.get(node.input[1] if node.input[1:] else "", (None, None))
            if not (weight and use and _has_inputs(use)) or weight in results:
                continue
            is_shared = stages.readers_of(one.name for one in weight.uses) > 1
            key = node.input[0], is_shared, use.shape[2:], str(node.attribute)
            if key not in latest:
                latest.clear()
                latest[key] = Gptq(_moments_of(use, stages, samples.labels), is_shared)
            results[weight] = rounded(weight, latest[key])


def _type_of(use: Use) -> np.dtype[np.generic]:
    return helper.tensor_dtype_to_np_dtype(use.element_type)


def _as_operand(matrix: Array, use: Use) -> Array:
    return np.ascontiguousarray(use.as_stored(matrix).reshape(use.shape), _type_of(use))


def _has_inputs(use: Use) -> bool:
    """Whether all its columns meet the same rows, of the node's first input."""
    is_plain = use.position == 1 and len(use.stored_shape) == 2
    is_whole = attributes_of(use.node).get("group", 1) == 1
    return is_plain and is_whole and use.node.op_type in ("Attention", "Conv", "Gemm", "MatMul")


def _moments_of(use: Use, stages: Stages, labels: Sequence[str]) -> Moments:
    depth, name = use.stored_shape[use.axis], structure.name_of(use.node)
    require_memory(_BYTES_PER_MOMENT * depth**2, f"GPTQ of the {depth:,} inputs of {name!r}")
    source = use.node.input[0]
    moments, waiting = Moments(depth), list[Pair]()
    for number, pair in enumerate(stages.values(source)):
        exact, actual = (_rows_of(np.asarray(one, np.float32), use) for one in pair)
        if not np.isfinite(exact).all():
            raise InputError(
                f"{labels[number]}: the float model gives NaN or infinity in {source!r}. "
                f"Leave that sample out, or keep {name!r} in float."
            )
        waiting.append((exact, actual if actual.shape == exact.shape else exact))
        if len(waiting) * len(exact) >= _LEAST_ROWS or number == len(labels) - 1:
            moments.add(*map(np.concatenate, zip(*waiting, strict=True)))
            waiting.clear()
    return moments


def _rows_of(x: Array, use: Use) -> Array:
    given = attributes_of(use.node)
    if use.node.op_type != "Conv":
        return (x.T if given.get("transA") else x).reshape(-1, use.stored_shape[use.axis])
    rank = x.ndim - 2  # im2col.
    dilations, strides = (given.get(name, [1] * rank) for name in ("dilations", "strides"))
    spans = [(size - 1) * step + 1 for size, step in zip(use.shape[2:], dilations, strict=True)]
    pads = given.get("pads", [0] * 2 * rank)
    if given.get("auto_pad", b"").startswith(b"SAME"):
        pads = [*((span - 1) // 2 for span in spans), *(span // 2 for span in spans)]
    padded = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, tuple(range(2, x.ndim)))
    steps = tuple(slice(None, None, step) for step in (1, 1, *strides, *dilations))
    patches = np.moveaxis(windows[steps], 1, rank + 1)
    every = -(-patches.size // _MOST_IN_PATCHES) or 1
    return patches[:, ::every].reshape(-1, use.stored_shape[1])
