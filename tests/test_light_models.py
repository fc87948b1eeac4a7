"""Whole networks: those that the onnx package ships, with seeded random weights."""

import pytest

import bevel
from bench import models
from tests.support import assert_close, reference


@pytest.mark.parametrize("name", models.LIGHT)
def test_agrees_with_onnx_runtime(name):
    model = models.light_model(name)
    feed = models.inputs_for(model)
    assert_close(bevel.load(bevel.compile(model)).run(feed), reference(model, feed), 1e-4)
