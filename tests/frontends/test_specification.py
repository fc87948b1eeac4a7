"""The onnx package's own test cases, for every operator that Bevel has: right, or refused."""

import collections
import functools
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import bevel
from bevel.frontends.onnx.call import CONVERTERS
from bevel.frontends.onnx.structure import OLDEST_OPSET, all_nodes
from tests.support import reference

# What the cases hold for these is one runtime's random draw.
UNTESTED = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}


# Its outputs are onnx.reference's, which counts what a window hangs over as padding. ONNX Runtime
# and the specification do not.
WRONG_IN_ONNX = {"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"}


@functools.cache
def cases_by_operator():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    found = collections.defaultdict(list)
    for case in cases:
        operators = {node.op_type for node in all_nodes(case.model.graph)}
        if operators <= CONVERTERS.keys() - UNTESTED and "expanded" not in case.name:
            found[case.model.graph.node[-1].op_type].append(case)
    return found


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def run(case):
    """With all operands as inputs or, if that is refused, with the integer ones as constants."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for opset in model.opset_import:  # A case has its operator's first opset, however old.
        opset.version = max(opset.version, OLDEST_OPSET)
    names = [value.name for value in model.graph.input]
    feed = dict(zip(names, map(as_array, case.data_sets[0][0]), strict=True))
    try:
        artifact = bevel.compile(model)
    except bevel.UnsupportedError as error:
        if "must be constant" not in str(error):
            raise
        for name in names[1:]:
            if feed[name].dtype.kind == "i":
                model.graph.initializer.append(onnx.numpy_helper.from_array(feed.pop(name), name))
        artifact = bevel.compile(model)
    return bevel.load(artifact).run(feed).values()


def passes(case):
    try:
        results = run(case)
    except bevel.UnsupportedError:
        return False
    inputs, outputs = case.data_sets[0]
    if case.name in WRONG_IN_ONNX:
        outputs = reference(case.model, {case.model.graph.input[0].name: inputs[0]}).values()
    for actual, expected in zip(results, map(as_array, outputs), strict=True):
        compare = np.testing.assert_array_equal
        if actual.dtype.kind == "f":
            compare = functools.partial(np.testing.assert_allclose, rtol=case.rtol, atol=1e-6)
        compare(actual, expected, err_msg=case.name, strict=True)
    return True


@pytest.mark.parametrize("operator", sorted(CONVERTERS.keys() - UNTESTED))
def test_operator(operator):
    assert sum(map(passes, cases_by_operator()[operator])) > 0
