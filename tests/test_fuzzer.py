import pytest

from tests.support import Graph, fuzzing


@pytest.mark.parametrize("seed", range(4, 11))
def test_a_short_run_is_clean(seed, tmp_path):
    assert fuzzing.try_case(seed, *fuzzing.case_for((seed, 0)), tmp_path) == fuzzing.CLEAN


def test_a_failure_is_shrunk_to_its_node():
    g = Graph()
    x = g.input((3, 4))
    g.output(g.Abs(g.Add(g.Tanh(g.Neg(x)), g.Exp(x))), g.Relu(x))

    def fails(model, feeds):
        return any(node.op_type == "Tanh" for node in model.graph.node)

    model, (feed,) = fuzzing.shrunk(g.model(), [g.feed, g.feed], fails)
    assert [node.op_type for node in model.graph.node] == ["Tanh"]
    assert model.graph.node[0].input[0] in feed


def test_shrinking_ends_at_a_node_with_two_outputs():
    g = Graph()
    g.output(*g.TopK(g.Neg(g.input((3, 4))), [2], outputs=2))

    def fails(model, feeds):
        return model.graph.node[-1].op_type == "TopK"

    model, _ = fuzzing.shrunk(g.model(), [g.feed], fails)
    assert (len(model.graph.node), len(model.graph.output)) == (1, 1)
