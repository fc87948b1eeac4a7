"""How much each layer's rounding alone moves the outputs.

One build of the float model has a switch, as an input, for rounding each tensor. So a trial costs a
run, and not a compile.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from bevel.compiler.frontends.models import Observed
from bevel.compiler.ir.arithmetic import cast, select
from bevel.compiler.ir.expression import Expression
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.elementwise import map_elements
from bevel.compiler.ops.quantized import round_within
from bevel.datafiles.samples import Feed
from bevel.quantization.layers import FLOAT, FloatLayer, Model, Scheme
from bevel.quantization.measuring import Errors
from bevel.quantization.weights import rounded
from bevel.runtime import Model as Loaded
from bevel.support.progress import Progress
from bevel.support.types import BOOL, FLOAT32

_SWITCHES = "\0switches"


class Promotion(NamedTuple):
    layer: FloatLayer
    bits: int  # To raise it to.
    gain: float  # The square of the error that this takes away.


def steps_by_gain(
    model: Model,
    scheme: Scheme,
    load: Callable[[object], Loaded],
    feeds: Sequence[Feed],
    progress: Progress,
) -> list[Promotion]:
    """16 bits take away what a layer's tensors lose, and only float what its weights do."""
    switches = _Switches(scheme)
    with load(Observed(model, switches)) as simulation:
        losses = dict(
            zip(
                switches.names,
                _losses(simulation, len(switches.names), feeds, progress),
                strict=True,
            )
        )
    layers = [layer for layer, bits in scheme.bits.items() if bits < FLOAT]
    # A tensor is raised with the first layer that reads it, or else with the one that gives it.
    owners = {one.output: one for one in layers} | {
        name: one for one in layers[::-1] for name in one.inputs
    }
    gains: dict[tuple[FloatLayer, int], float] = {
        (one, FLOAT): losses[one.weights.name] if one.weights else 0 for one in layers
    }
    for name, layer in owners.items():
        key = layer, 16 if scheme.grids[name].bits == 8 else FLOAT
        gains[key] = gains.get(key, 0) + losses[name]
    return sorted(
        (Promotion(*key, gain) for key, gain in gains.items()), key=lambda step: -step.gain
    )


def _losses(
    simulation: Loaded, count: int, feeds: Sequence[Feed], progress: Progress
) -> Iterable[float]:
    errors, names = [Errors() for _ in range(count)], [info.name for info in simulation.outputs]
    for done, feed in enumerate(feeds):
        expected = simulation._run_tensors(feed | {_SWITCHES: np.zeros(count, bool)})
        for number, one in enumerate(errors):
            progress("finding the sensitive layers", done * count + number, len(feeds) * count)
            one.add(
                simulation._run_tensors(feed | {_SWITCHES: np.arange(count) == number}), expected
            )
    return (one.worst(names) ** 2 for one in errors)


class _Switches:
    """An observer of the importer."""

    def __init__(self, scheme: Scheme) -> None:
        self._grids = scheme.grids
        self._weights = {
            one.weights.name: one.weights
            for one, bits in scheme.bits.items()
            if one.weights and bits < FLOAT
        }
        self.names = {name: at for at, name in enumerate([*self._grids, *self._weights])}

    def __call__(self, builder: Builder, name: str, tensor: Tensor) -> Tensor:
        inputs = builder.graph.inputs
        if _SWITCHES not in inputs:
            inputs[_SWITCHES] = builder.tensor(BOOL, [len(self.names)])
        if name not in self.names:
            return tensor
        is_on = builder.compute([], lambda _: inputs[_SWITCHES][self.names[name]])
        if weights := self._weights.get(name):
            coarse = builder.constant(rounded(weights).real(weights.axis))
            return map_elements(builder, select, is_on, coarse, tensor)
        grid = self._grids[name]

        def on_grid(x: Expression, switch: Expression) -> Expression:
            return select(
                switch, cast(round_within(x / grid.scale, *grid.limits), FLOAT32) * grid.scale, x
            )

        return map_elements(builder, on_grid, tensor, is_on)
