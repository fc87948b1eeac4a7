"""The structure of an ONNX model, checked before any operator is converted."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import onnx
import onnx.inliner

from bevel.compiler.frontends.refusals import refuse_operators
from bevel.errors import ModelError, UnsupportedError
from bevel.support import limits

OLDEST_OPSET, NEWEST_OPSET = 7, 29
STANDARD_DOMAINS = ("", "ai.onnx")
ML_DOMAIN = "ai.onnx.ml"


def opset_of(model: onnx.ModelProto | onnx.FunctionProto) -> int:
    versions = [one.version for one in model.opset_import if one.domain in STANDARD_DOMAINS]
    graph = model.graph if isinstance(model, onnx.ModelProto) else model
    used = (node.op_type for node in all_nodes(graph) if node.domain in STANDARD_DOMAINS)
    declared = versions[0] if versions else 0
    if declared < OLDEST_OPSET and all(_is_unchanged_since(declared, name) for name in used):
        return OLDEST_OPSET  # Converters to ai.onnx.ml declare the oldest opset that will do.
    if not versions:
        raise UnsupportedError("the model uses no opset of the standard ONNX domain.")
    if not OLDEST_OPSET <= versions[0] <= NEWEST_OPSET:
        raise UnsupportedError(
            f"the model uses opset {versions[0]}, and Bevel reads {OLDEST_OPSET} to "
            f"{NEWEST_OPSET}. Export it for one of those, or use onnx.version_converter."
        )
    return versions[0]


def _is_unchanged_since(opset: int, name: str) -> bool:
    """Up to the oldest opset that is read."""
    if not (isinstance(name, str) and onnx.defs.has(name, OLDEST_OPSET)):
        return False
    return onnx.defs.get_schema(name, OLDEST_OPSET).since_version <= opset


def name_of(node: onnx.NodeProto) -> str:
    """A node's name or, as many have none, that of its first output."""
    name = node.name or next(iter(node.output), "")
    return name.decode(errors="replace") if isinstance(name, bytes) else name


def operator_of(node: onnx.NodeProto) -> str:
    is_standard = node.domain in STANDARD_DOMAINS
    return str(node.op_type) if is_standard else f"{node.domain}.{node.op_type}"


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_nodes(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for subgraph in subgraphs(node):
            yield from all_nodes(subgraph)


def all_graphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    return [graph, *(one for node in all_nodes(graph) for one in subgraphs(node))]


def without_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with its own functions written out, once it is known to be within the limits."""
    functions = {(one.domain, one.name, one.overload): one for one in model.functions}
    count = 0
    pending: list[tuple[Iterable[onnx.NodeProto], int]] = [(model.graph.node, 0)]
    while pending:
        nodes, depth = pending.pop()
        if depth > limits.NESTING:
            raise UnsupportedError(
                f"subgraphs and functions are nested more than {limits.NESTING} deep, the limit."
            )
        for node in nodes:
            count += 1
            if count > limits.NODES:
                raise UnsupportedError(
                    f"the model has more than {limits.NODES:,} nodes, the limit."
                )
            pending += [(subgraph.node, depth + 1) for subgraph in subgraphs(node)]
            if function := functions.get((node.domain, node.op_type, node.overload)):
                pending.append((function.node, depth + 1))
    try:
        return onnx.inliner.inline_local_functions(model) if functions else model
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise ModelError(f"the model's functions cannot be expanded: {error}") from error


def is_wholly(node: onnx.NodeProto, is_supported: Callable[[str], bool]) -> bool:
    """Whether its operator is supported, and all of those in its subgraphs."""
    inner = (one for subgraph in subgraphs(node) for one in all_nodes(subgraph))
    return all(is_supported(operator_of(one)) for one in (node, *inner))


def refuse_unsupported(graph: onnx.GraphProto, is_supported: Callable[[str], bool]) -> None:
    missing: dict[str, list[str]] = defaultdict(list)
    for node in all_nodes(graph):
        if not is_supported(operator := operator_of(node)):
            missing[operator].append(name_of(node))
    refuse_operators(missing)


def names_used(node: onnx.NodeProto) -> set[str]:
    names = set(node.input)
    for subgraph in subgraphs(node):
        inside = {output.name for output in subgraph.output}
        inside = inside.union(*map(names_used, subgraph.node))
        inside -= {name for inner in subgraph.node for name in inner.output}
        names |= (
            inside
            - {one.name for one in subgraph.input}
            - {one.name for one in subgraph.initializer}
        )
    return names


def in_running_order(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The file's order where that is valid. Tools that edit models often leave it otherwise."""
    nodes = list(graph.node)
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, position) != position:
                raise ModelError(f"two nodes write the tensor {name!r}.")
    waiting = [{producers[n] for n in names_used(node) if n in producers} for node in nodes]
    consumers = defaultdict(list)
    for position, needed in enumerate(waiting):
        for producer in needed:
            consumers[producer].append(position)
    ready = [position for position, needed in enumerate(waiting) if not needed]
    ordered = []
    while ready:
        position = heapq.heappop(ready)
        ordered.append(nodes[position])
        for consumer in consumers[position]:
            waiting[consumer].remove(position)
            if not waiting[consumer]:
                heapq.heappush(ready, consumer)
    if len(ordered) < len(nodes):
        stuck = next(node for node, needed in zip(nodes, waiting, strict=True) if needed)
        raise ModelError(f"the graph has a cycle, which the node {name_of(stuck)!r} depends on.")
    return ordered
