"""An output's last position alone: the same numbers, for the work of one row."""

import numpy as np
import pytest

import bevel
from tests.support import Graph, assert_close, decoders
from tests.support.decoders import WIDTH, WORDS


def head_operations(artifact):
    heads = [one for one in artifact.manifest.kernels if one.shape[-1:] == (WORDS,)]
    return max(one.typical_operations for one in heads)


@pytest.mark.parametrize("spelling", [decoders.genai, decoders.optimum, decoders.merged])
def test_a_decoder_gives_its_last_logits_and_all_of_its_cache(spelling):
    g = spelling()
    artifact = bevel.compile(g.model(), last_position="logits")
    assert artifact.outputs[0].shape[1:] == (1, WORDS)
    assert head_operations(artifact) == 2 * WIDTH * WORDS
    model = bevel.load(artifact)
    for shape in (1, 1), (2, 7):
        feed = decoders.feed_for(g, g.random.integers(0, WORDS, shape))
        expected = g.expected(feed)
        assert_close(model.run(feed), expected | {"logits": expected["logits"][:, -1:]}, 1e-4)
    model.bind()
    model.run(model.decoder.inputs([3, 4, 5]))
    wanted = decoders.logits_of(g, [3, 4, 5, 6])[:, -1:]
    assert_close(model.run(model.decoder.inputs([6], past=3)), {"logits": wanted}, 1e-4)


def test_what_others_read_stays_whole_and_an_empty_sequence_is_refused():
    g = Graph()
    x = g.Relu(g.input((5, 3), ["steps", 3], "x"))
    joined = g.Concat(g.Sub(x, g.ReduceMean(x, [0])), g.CumSum(x, np.int64(0)), axis=1)
    g.output(g.Tanh(joined), g.Concat(x, x, axis=0), x)
    model = g.load(last_position={g.outputs[0]: 0, g.outputs[1]: -2})
    expected = g.expected()
    assert_close(model.run(g.feed), expected | {one: expected[one][-1:] for one in g.outputs[:2]})
    with pytest.raises(bevel.InputError, match="no positions has no last one"):
        model.run(g.normal(0, 3))


def test_a_check_compares_the_last_position():
    g = decoders.optimum()
    assert bevel.check(g.model(), decoders.feed_for(g, [1, 2, 3]), last_position=["logits"]).passed


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ("logit", "'logit'.*output tensors, which are 'Relu2'"),
        ({"Relu2": 2}, r"\[5, 3\], so there is no last position on an axis 2"),
        ("Relu2", "not clear which axis.*--last-position Relu2=0"),
        (True, "the name of an output, such as 'logits'"),
    ],
)
def test_an_output_or_an_axis_that_is_not_there_is_refused(wanted, message):
    g = Graph()
    with pytest.raises(bevel.InputError, match=message):
        g.output(g.Relu(g.input((5, 3)))).load(last_position=wanted)
