"""Outputs that an exported library holds: those whose size depends on data, and bound ones."""

import ctypes

import numpy as np
import pytest

import bevel
from tests.exporting.builds import Instance, detector
from tests.support import Graph, assert_close, reference_runner

CHECK_FAILED, BAD_ARGUMENT, STOPPED = 1, 3, 5


def pointers(*arrays):
    return np.uintp([0 if one is None else one.ctypes.data for one in arrays])


def test_a_detector_gives_as_many_boxes_as_it_finds(tmp_path):
    g, counts = detector(), set()
    bevel.export(g.model(), tmp_path)
    reference, (name,) = reference_runner(g.model()), g.feed
    with Instance(tmp_path) as instance:
        assert instance.call("output_size", 1, None, result=ctypes.c_int64) == -1
        for scale in 1, 0, 2, 1:
            image, start = scale * g.normal(1, 3, 12, 12), np.uintp([1])
            expected = reference({name: image})
            scores, boxes = map(np.empty_like, expected.values())
            assert instance.call("run", image, scores, start) == 0
            assert start[0] == (instance.call("output_data", 1, result=ctypes.c_void_p) or 0)
            results = scores, instance.held(1, boxes)
            assert_close(dict(zip(expected, results, strict=True)), expected, 1e-4)
            counts.add(len(boxes))
        assert instance.call("run_arrays", pointers(image), pointers(scores, boxes)) == BAD_ARGUMENT
        assert "takes no buffer" in instance.error()
    assert 0 in counts and len(counts) > 2


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    """From tokens and a cache to a result, the longer cache, and a score for each of its rows."""
    g, folder = Graph(), tmp_path_factory.mktemp("decoder")
    new = g.Gather(g.normal(10, 4), g.input(np.int64([1]), ["new"], name="tokens"), name="embed")
    present = g.Concat(g.input((3, 4), ["past", 4], name="cache"), new, axis=0)
    scores = g.Softmax(g.MatMul(new, g.Transpose(present)))
    bevel.export(g.output(g.MatMul(scores, present), present, scores).model(), folder)
    return folder, reference_runner(g.model())


def step(instance, reference, tokens, past, *, gives_past=False):
    """Checks one run, and gives the cache after it."""
    tokens, given = np.int64(tokens), past if gives_past else None
    expected = reference({"tokens": tokens, "cache": past})
    result, present, scores = map(np.empty_like, expected.values())
    shapes = np.int64(tokens.shape), np.int64(past.shape) if gives_past else None
    assert instance.call("resize_inputs", pointers(*shapes)) == 0
    assert instance.call("output_size", 2, None, result=ctypes.c_int64) == scores.size
    assert instance.call("run", tokens, given, result, None, scores) == 0, instance.error()
    present = instance.held(1, present)
    assert_close(dict(zip(expected, (result, present, scores), strict=True)), expected)
    return present


EMPTY = np.zeros((0, 4), np.float32)


def test_a_bound_cache_grows_until_a_reset(decoder):
    folder, reference = decoder
    with Instance(folder) as instance:
        assert instance.call("bind", 1, 0) == BAD_ARGUMENT and "'tokens'" in instance.error()
        assert instance.call("bind", 1, 1) == 0 and instance.error() is None
        past = EMPTY
        for tokens in [3, 1, 4], [1], [5], [9, 2]:
            past = step(instance, reference, tokens, past)
        shorter = step(instance, reference, [6], past[:2], gives_past=True)
        assert len(step(instance, reference, [7], shorter)) == 4
        instance.call("reset", result=None)
        step(instance, reference, [8], EMPTY)


def test_a_cache_with_gaps_between_its_rows_is_read_dense(tmp_path):
    g = Graph()
    past, new = g.input((3, 0, 8), [3, "past", 8]), g.input((3, 1, 8))
    bevel.export(g.output(g.Concat(past, new, axis=1)).model(), tmp_path)
    tokens = g.normal(3, 4, 8)
    with Instance(tmp_path) as instance:
        instance.call("bind", 0, 0)
        for length in range(1, 5):
            assert instance.call("resize", np.int64([0])) == 0
            assert instance.call("run", None, tokens[:, length - 1].copy(), None) == 0
            np.testing.assert_array_equal(instance.held(0, tokens), tokens[:, :length])


def test_a_run_that_fails_or_is_stopped_says_why_and_keeps_the_cache(decoder):
    folder, reference = decoder
    buffers = np.float32([0] * 4), None, np.float32([0] * 3)
    with Instance(folder) as instance:
        instance.call("bind", 1, 1)
        past, values = step(instance, reference, [3, 1], EMPTY), np.int64([0] * 4)
        assert instance.call("resize", np.int64([1, 99])) == 0  # The cache has a size of its own.
        assert instance.call("run", np.int64([77]), None, *buffers) == CHECK_FAILED
        template = instance.call("failure", values, result=ctypes.c_char_p).decode()
        node, reason = template.format(*values).split(": ", 1)
        assert (node, "77" in reason) == ("the Gather node 'embed'", True)
        assert instance.error() == f"{node} cannot take these inputs: {reason}."
        instance.call("stop", result=None)
        assert instance.call("run", np.int64([1]), None, *buffers) == STOPPED
        assert instance.call("failure", None, result=ctypes.c_char_p) is None
        step(instance, reference, [4], past)


def test_an_output_cannot_outgrow_its_buffer_with_the_cache(decoder):
    folder, reference = decoder
    with Instance(folder) as instance:
        instance.call("bind", 1, 1)
        past, scores = step(instance, reference, [3], EMPTY), np.float32([0, 42])
        for reason in "has changed with a bound value", "the sizes are not set":
            status = instance.call("run", np.int64([1]), None, np.float32([0] * 4), None, scores)
            assert (status, reason in instance.error(), scores[1]) == (BAD_ARGUMENT, True, 42)
        step(instance, reference, [1], past)
