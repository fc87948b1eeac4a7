"""Runs a model on all samples a few nodes at a time, so that one layer's weights are in memory.

Each stage is compiled with its weights as inputs, and is run for two streams: the float model's,
and that of the model as far as it has been quantized. Tensors wait on disk between stages.
"""

from __future__ import annotations

import itertools
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from bevel.compiler.frontends.onnx import OnnxModel, structure
from bevel.datafiles.samples import Samples
from bevel.quantization.weight_only.spools import Pair, Spool
from bevel.runtime import Model
from bevel.support.types import Array

_Shapes = Mapping[str, Sequence[tuple[int, ...]]]  # Of each tensor, in each run.

_OF_SHAPES = ("Shape", "Size")
_NO_TENSORS = (
    *("Optional", "SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert"),
    *("SequenceMap", "SplitToSequence"),
)


def declared(name: str, dtype: np.dtype[Any], shape: Sequence[int | str]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)


class Stages:
    """`operands` gives the pair for each name that was cut out of the model."""

    def __init__(
        self,
        model: OnnxModel,
        operands: Mapping[str, Callable[[], Pair]],
        samples: Samples,
        load: Callable[[OnnxModel], Model],
    ) -> None:
        self._model, self._operands, self._samples, self._load = model, operands, samples, load
        self._constants = {one.name: one for one in model.proto.graph.initializer}
        self._nodes, self._at = list(model.proto.graph.node), 0
        self._reads: dict[int, set[str]] = {}
        self._spools: dict[str, Spool] = {}
        # Where a text takes several steps, its cache passes from each to the next within a stage.
        caches = samples.decoder.cache if samples.decoder and any(samples.pasts) else {}
        self._presents = {past: present for present, past in caches.items()}
        self._folder = tempfile.TemporaryDirectory(prefix="bevel-activations-")
        self._paths = (Path(self._folder.name, str(number)) for number in itertools.count())

    def close(self) -> None:
        self._folder.cleanup()

    def nodes(self) -> Iterator[onnx.NodeProto]:
        """In running order. An If with weights gives way to the branch that all samples take."""
        for number in range(len(self._samples)):
            self._keep(feed := self._samples[number], feed)
        while self._at < len(self._nodes):
            node = self._nodes[self._at]
            if (branch := self._branch_of(node)) is None:
                yield node
                self._at += 1
                continue
            self._constants |= {one.name: one for one in branch.initializer}
            ends = zip(branch.output, node.output, strict=True)
            copies = [helper.make_node("Identity", [a.name], [b]) for a, b in ends if a.name != b]
            self._nodes[self._at : self._at + 1] = [*branch.node, *copies]
            self._reads.clear()

    def readers_of(self, names: Iterable[str]) -> int:
        wanted = set(names)
        return sum(not wanted.isdisjoint(self._read_by(one)) for one in self._nodes)

    def values(self, name: str) -> Iterator[Pair]:
        """For each sample. It is an input of the node that `nodes` has come to."""
        if name not in self._spools:
            self._run_to(name)
        return (self._spools[name][sample] for sample in range(len(self._samples)))

    def _branch_of(self, node: onnx.NodeProto) -> onnx.GraphProto | None:
        if node.op_type != "If" or self._operands.keys().isdisjoint(self._read_by(node)):
            return None
        sides = {bool(one.any()) for pair in self.values(node.input[0]) for one in pair}
        branches = {one.name == "then_branch": one.g for one in node.attribute}
        return branches[sides.pop()] if len(sides) == 1 else None

    def _read_by(self, node: onnx.NodeProto) -> set[str]:
        if id(node) not in self._reads:
            self._reads[id(node)] = structure.names_used(node) - {""}
        return self._reads[id(node)]

    def _run_to(self, name: str) -> None:
        carried = self._caches_behind(name)
        nodes, read = self._behind({name, *carried.values()}, self._spools.keys())
        made = {one for node in nodes for one in node.output}
        at_hand = made & self._storable() | self._spools.keys()
        later = set().union(*map(self._read_by, self._nodes[self._at :]))
        live = self._behind(later, at_hand)[1] & at_hand | {name}
        kept = sorted(live - self._spools.keys())
        inputs = {one: self._shapes_of(one) for one in sorted(read & self._spools.keys() - made)}
        weights = {one: self._operands[one]() for one in sorted(read & self._operands.keys())}
        stage = self._stage(nodes, read, inputs, weights, [*kept, *carried.values()])
        with self._load(stage) as model:
            for results in self._runs(model, inputs, weights, carried):
                self._keep(*({one: side[one] for one in kept} for side in results))
        for dead in self._spools.keys() - live:
            self._spools.pop(dead).path.unlink()

    def _caches_behind(self, name: str) -> dict[str, str]:
        """Those whose contents it needs, and not only their shapes."""
        nodes = self._behind({name}, self._spools.keys())[0]
        read = set().union(*(self._read_by(one) for one in nodes if one.op_type not in _OF_SHAPES))
        return {past: present for past, present in self._presents.items() if past in read}

    def _runs(
        self, model: Model, inputs: _Shapes, weights: Mapping[str, Pair], carried: Mapping[str, str]
    ) -> Iterator[list[dict[str, Array]]]:
        """For each sample, the outputs of both streams."""
        results: list[dict[str, Array]] = []
        for sample, past in enumerate(self._samples.pasts):
            pairs = {**weights, **{one: self._spools[one][sample] for one in inputs}}
            for one in self._presents.keys() & inputs.keys() if past else ():
                if one in carried:
                    pairs[one] = results[0][carried[one]], results[1][carried[one]]
                else:
                    blank = np.empty(inputs[one][2 * sample], self._spools[one].dtype)
                    pairs[one] = blank, blank
            feeds = ({one: pair[side] for one, pair in pairs.items()} for side in (0, 1))
            yield (results := list(map(model._run_tensors, feeds)))

    def _shapes_of(self, name: str) -> list[tuple[int, ...]]:
        """Two for each sample. A cache that is passed on is empty in its spool."""
        shapes = self._spools[name].shapes
        if name not in self._presents:
            return shapes
        pasts = (past for past in self._samples.pasts for _ in range(2))
        return [tuple(size or past for size in shapes[0]) for past in pasts]

    def _behind(
        self, names: set[str], known: Iterable[str]
    ) -> tuple[list[onnx.NodeProto], set[str]]:
        """The nodes that give these from the known tensors, and all that is read on the way."""
        needed, known, nodes = set(names), set(known), []
        for node in reversed(self._nodes):
            if any(one in needed and one not in known for one in node.output):
                nodes.append(node)
                needed |= self._read_by(node)
        return nodes[::-1], needed

    def _storable(self) -> set[str]:
        """What follows from shapes alone is worked out again, so that the compiler sees into it."""
        data = {*(one.name for one in self._model.proto.graph.input), *self._operands}
        others = set[str]()
        for node in self._nodes:
            if node.op_type not in _OF_SHAPES and not data.isdisjoint(self._read_by(node)):
                data.update(filter(None, node.output))
            if any(one.op_type in _NO_TENSORS for one in _with_inner(node)):
                others.update(node.output)
        return data - others

    def _stage(
        self,
        nodes: Sequence[onnx.NodeProto],
        read: set[str],
        inputs: _Shapes,
        weights: Mapping[str, Pair],
        outputs: Sequence[str],
    ) -> OnnxModel:
        """Axes whose sizes vary, and vary alike, share a label."""
        labels: dict[tuple[int, ...], str] = defaultdict(lambda: f"size{len(labels)}")
        declarations = []
        for name, shapes in inputs.items():
            axes = zip(*shapes, strict=True)
            shape = [sizes[0] if len(set(sizes)) == 1 else labels[sizes] for sizes in axes]
            declarations.append(declared(name, self._spools[name].dtype, shape))
        declarations += [declared(name, one.dtype, one.shape) for name, (one, _) in weights.items()]
        graph = helper.make_graph(
            nodes,
            "stage",
            declarations,
            [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(outputs)],
            [self._constants[name] for name in sorted(read & self._constants.keys())],
        )
        opsets = self._model.proto.opset_import
        return replace(self._model, proto=helper.make_model(graph, opset_imports=opsets))

    def _keep(self, exact: Mapping[str, Array], actual: Mapping[str, Array]) -> None:
        for name in exact:
            if name not in self._spools:
                self._spools[name] = Spool(next(self._paths))
            self._spools[name].add((exact[name], actual[name]))


def _with_inner(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    yield node
    yield from (one for graph in structure.subgraphs(node) for one in structure.all_nodes(graph))
