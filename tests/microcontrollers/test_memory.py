"""Overlapping tensors, going line by line, and budgets. Modules run here, between guard bytes."""

import re

import numpy as np
import pytest

import bevel
from bevel.support.text import bytes_in
from tests.kernels.test_integers import network
from tests.support import Graph, assert_close
from tests.support.random_graphs import RandomGraph
from tests.support.static import OnHost
from tests.support.tflite import Flat, published
from tests.tflite.test_operators import strides


def least_ram(model, shapes=None):
    """What the refusal says is needed."""
    with pytest.raises(bevel.OutOfMemoryError) as refusal:
        OnHost(model, shapes, ram=1)
    return int(re.search(r"needs ([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))


def test_depthwise_and_pointwise_layers_run_nearly_in_place():
    f, shape = Flat("int8"), (1, 30, 30, 16)
    x = f.input(shape)
    for last in False, False, False, True:
        weights = f.weights((1, 3, 3, 16), 3)
        inputs, fields = [x, weights, f.bias(x, weights, 16)], strides(1, 1) | {"inner": True}
        x = f("DEPTHWISE_CONV_2D", inputs, shape, "DepthwiseConv2D", depthMultiplier=1, **fields)
        weights = f.weights((16, 1, 1, 16), 0)
        inputs = [x, weights, f.bias(x, weights, 16)]
        x = f("CONV_2D", inputs, shape, "Conv2D", **fields | {"inner": not last})
    model, feed = OnHost(f.contents()), f.feed()
    assert model.manifest.typical_arena_bytes < 1.1 * np.prod(shape)
    assert_close(model.run(feed), f.reference()(feed))


def test_the_ram_that_a_refusal_names_is_enough():
    f = network(side=24)
    least, feed = least_ram(f.contents()), f.feed()
    assert least < 24 * 24 * 40  # Its largest tensor.
    for ram in least, least + 5000:
        model = OnHost(f.contents(), ram=ram)
        assert model.manifest.typical_arena_bytes <= ram
        assert_close(model.run(feed), f.reference()(feed))


@pytest.mark.parametrize("seed", range(1, 9))
def test_random_graphs_in_the_least_ram(seed):
    g = RandomGraph(seed)
    shapes = {name: array.shape for name, array in g.feed.items()}
    model = OnHost(g.model(), shapes, ram=least_ram(g.model(), shapes))
    assert_close(model.run(g.feed), g.expected(), 1e-4)


@pytest.mark.parametrize(
    ("name", "ram", "flash"),
    [
        ("kws_ref_model", 10_000, 52_000),
        ("vww_96_int8", 45_000, 100_000),
        ("pretrainedResnet_quant", 36_000, 108_000),
    ],
)
def test_the_default_build_of_a_published_model_is_small(name, ram, flash):
    manifest = bevel.compile(published(f"{name}.tflite"), target="cortex-m4").manifest
    assert manifest.typical_arena_bytes <= ram
    assert manifest.static.flash_bytes <= flash
    assert manifest.static.stack_bytes <= 1024


def test_over_budget_names_the_bytes_the_layer_and_a_remedy():
    g = Graph()
    x = g.Conv(g.input((1, 2, 40, 40)), g.normal(32, 2, 1, 1), name="widen")
    model = g.output(x).model()
    with pytest.raises(
        bevel.OutOfMemoryError, match=r"needs 2\d\d,\d+ .* 131,072 .*'widen'.* int8"
    ):
        bevel.compile(model, target="cortex-m4", ram="128K")
    with pytest.raises(bevel.OutOfMemoryError, match=r"bytes of flash.* 200 .*weights.*'widen'"):
        bevel.compile(model, target="cortex-m4", flash=200)
    with pytest.raises(bevel.InputError, match="budgets for a microcontroller"):
        bevel.compile(model, ram="128K")


def test_sizes_that_are_not_fixed_are_refused():
    g = Graph()
    with pytest.raises(bevel.UnsupportedError, match="--shape batch=1"):
        bevel.compile(g.output(g.Relu(g.input((1, 3), ["batch", 3]))).model(), target="cortex-m3")
    g = Graph()
    with pytest.raises(bevel.UnsupportedError, match=r"'where'.*no heap"):
        bevel.compile(g.output(g.NonZero(g.input((3,)), name="where")).model(), target="cortex-m3")


@pytest.mark.parametrize("index", [5, -6, 2**32 + 1, 2**63 - 1, -(2**63)])
def test_an_index_from_data_does_not_wrap_into_32_bits(index):
    g = Graph()
    x = g.input(np.int64([0, -5, 4]))
    model = OnHost(g.output(g.Gather(g.normal(5, 3), x, name="lookup")).model())
    with pytest.raises(bevel.InputError, match=r"'lookup'.*out of range"):
        model.run({x: np.int64([0, index, 1])})
    assert_close(model.run(g.feed), g.expected())


@pytest.mark.parametrize(
    ("text", "size"),
    [(34000, 34000), ("34,000", 34000), (" 128 kB", 2**17), ("1.5MiB", 3 * 2**19), ("0x400", 1024)],
)
def test_sizes_as_people_type_them(text, size):
    assert bytes_in(text, "ram") == size


@pytest.mark.parametrize("text", ["", "-1", "12 bananas", "1,5K", True])
def test_what_is_no_size(text):
    with pytest.raises(bevel.InputError, match="ram takes bytes"):
        bytes_in(text, "ram")
