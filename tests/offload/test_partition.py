"""Random graphs, with a random share of their nodes left to the host."""

import graphlib
import random
from types import SimpleNamespace

import pytest

from bevel.offload.graphs import HostGraph, HostNode
from bevel.offload.partition import partition


def random_graph(generator, groups_nodes_itself):
    nodes, names = [], ["input", "weight"]
    for number in range(generator.randrange(1, 40)):
        inputs = tuple(generator.choices(names[-6:] + names[:2], k=generator.randrange(1, 4)))
        reason = "unknown" * (generator.random() < 0.25)
        work = generator.randrange(3)
        nodes.append(HostNode(f"n{number}", "Any", inputs, (f"t{number}",), (), reason, work=work))
        names.append(f"t{number}")
    outputs = set(names[2:]) - {name for node in nodes for name in node.inputs}
    graph = SimpleNamespace(
        nodes=nodes, outputs=outputs, weights={"weight"}, groups_nodes_itself=groups_nodes_itself
    )
    HostGraph.mark_constants(graph)
    return graph


@pytest.mark.parametrize("groups_nodes_itself", [False, True])
def test_there_is_no_cycle_and_each_tensor_that_the_host_needs_is_made(groups_nodes_itself):
    generator, counts = random.Random(0), set()
    for _ in range(1000):
        graph, most = random_graph(generator, groups_nodes_itself), generator.randrange(5)
        cuts = partition(graph, most, takes_small=False)
        taken = [at for cut in cuts for at in cut.members]
        assert len(taken) == len(set(taken)) and len(cuts) <= most
        assert not any(graph.nodes[at].reason for at in taken)
        left = [node for at, node in enumerate(graph.nodes) if at not in taken]
        assert all(node.reason or node.is_constant for node in left)
        steps = [*cuts, *left]
        makers = {name: step for step in steps for name in step.outputs}
        needs = {step: {makers[one] for one in step.inputs if one[0] == "t"} for step in steps}
        graphlib.TopologicalSorter(needs).prepare()
        assert graph.outputs <= makers.keys()
        counts.add(len(cuts))
    assert counts >= {0, 1, 2, 3}


def test_branches_beside_the_hosts_node_join_a_subgraph():
    def node(name, *inputs, reason=""):
        return HostNode(name, "Any", inputs, (name,), (), reason, work=1)

    nodes = [node("a", "x"), node("odd", "a", reason="unknown"), node("b", "a")]
    nodes += [node("c", "odd", "b"), node("other", "x", reason="unknown"), node("d", "other", "a")]
    nodes += [node("e", "c", "d")]
    graph = SimpleNamespace(nodes=nodes, outputs={"e"}, weights=set(), groups_nodes_itself=False)
    assert [cut.members for cut in partition(graph, 16, False)] == [(0, 2, 5), (3, 6)]
