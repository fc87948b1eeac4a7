"""Common slips get their cause and their remedy."""

from dataclasses import replace

import pytest

import bevel
from bevel.results import tuning
from tests.support import Graph


@pytest.fixture
def model():
    g = Graph()
    return g.output(g.Relu(g.input((2, 5)))).model()


def test_a_misspelt_keyword_is_told_from_one_that_needs_samples(model, tmp_path):
    with pytest.raises(TypeError, match=r"compile\(\) takes no 'shape'. Did you mean 'shapes'"):
        bevel.compile(model, shape={})
    with pytest.raises(TypeError, match=r"export\(\) takes 'bits' only with calibrate="):
        bevel.export(model, tmp_path, bits=8)
    with pytest.raises(TypeError, match=r"takes no 'percentil'. Did you mean 'percentile'"):
        bevel.compile(model, calibrate=tmp_path, percentil=99)
    with pytest.raises(TypeError, match=r"takes no 'keyword'.(?!.*'keywords')"):
        bevel.check(model, keyword=1)


def test_a_size_for_a_model_whose_sizes_are_fixed(model):
    with pytest.raises(bevel.InputError, match=r"no dynamic dimensions\. Leave that shape out"):
        bevel.compile(model, shapes={"batch": 1})


def test_a_search_that_timed_nothing_does_not_claim_that_nothing_is_faster():
    idle = bevel.Tuning(1, 1, workloads=1, improved=0, measured=0, wrong=0, crashed=0, hung=0)
    assert "budget is too short" in tuning.facts(idle)["tuned"]
    assert "reliably faster" in tuning.facts(replace(idle, measured=3))["tuned"]
