"""Instructions under QEMU, and memory, for the microcontroller targets."""

import statistics
from pathlib import Path

import numpy as np

import bevel
from bench import models
from bench.page import Rows, Unmeasurable
from bevel.cli.summaries import ArtifactSummary
from tests.support import Graph

TINY = ("kws_ref_model", "vww_96_int8", "pretrainedResnet_quant", "ad01_int8")
_FRONT_ENDS = ("audio_preprocessor_int8", "mfcc")  # Of one frame of sound, and of a second.
CORES = (*(f"cortex-{core}" for core in ("m0plus", "m3", "m4", "m7", "m33", "m55")), "riscv32")
_TINY_CORES = ("cortex-m0plus", "cortex-m4", "cortex-m55", "riscv32")
_BUDGETS = {"vww_96_int8": 34_000}  # Below its largest tensor.


def of_layers() -> Rows:
    from bench.layers import CMSIS_NN, LAYERS

    yield "instructions for a multiply-accumulate", "core", "Bevel", "CMSIS-NN", "ratio"
    for core, theirs in CMSIS_NN.items():
        ratios = []
        for (name, model), peer in zip(LAYERS.items(), theirs, strict=True):
            instructions, summary = _measure(model.contents(), core, None)
            ours = instructions / (summary.operations / 2)
            ratios.append(ours / peer)
            yield name, core, f"{ours:.3f}", peer, f"{ratios[-1]:.2f}"
        yield "geometric mean", core, "", "", f"{statistics.geometric_mean(ratios):.2f}"


def of_models() -> Rows:
    yield "model", "core", "instructions", "RAM", "stack", "flash"
    for name in *TINY, *_FRONT_ENDS:
        if not (path := models.published_file(name)):
            raise Unmeasurable(f"{name} is not in $BEVEL_PUBLISHED_MODELS")
        builds = [(core, None) for core in _TINY_CORES]
        for core, ram in builds + [("cortex-m4", _BUDGETS.get(name))] * (name in _BUDGETS):
            instructions, summary = _measure(path, core, ram)
            memory = summary.memory
            figures = instructions, memory.ram_bytes, memory.stack_bytes, memory.flash_bytes
            label = f"{core}, --ram {ram}" if ram else core
            yield name, label, *(f"{figure:,}" for figure in figures)


def of_agent() -> Rows:
    """All of the firmware but the model: the agent with its stack, start-up code and the port."""
    yield "core", "the agent's flash", "the agent's RAM"
    graph = Graph()
    graph.output(graph.Neg(graph.input(np.zeros(4, np.int32))))
    for core in CORES:
        artifact = bevel.compile(graph.model(), target=core)
        with bevel.load(artifact, device=f"qemu://{core}") as model:
            flash, ram = model._session._module.firmware.overhead
        yield core, f"{flash:,}", f"{ram - artifact.manifest.static.stack_bytes:,}"


def _measure(model: object, core: str, ram: int | None) -> tuple[int, ArtifactSummary]:
    """A count means nothing for a wrong result, so that ends the run."""
    with bevel.connect(f"qemu://{core}") as device:
        is_onnx = isinstance(model, Path) and model.suffix == ".onnx"
        reference, tolerance = ("ONNX Runtime", 1e-5) if is_onnx else ("TFLite Micro", 0)
        comparison = bevel.check(model, device=device, tolerance=tolerance, ram=ram)
        if not (comparison and comparison.reference.startswith(reference)):
            raise SystemExit(f"On {core}, the outputs are not {reference}'s.")
        artifact = bevel.compile(model, target=core, ram=ram)
        timing = bevel.load(artifact, device=device).benchmark(repeat=1, progress=False)
    return timing.instructions, ArtifactSummary(artifact)
