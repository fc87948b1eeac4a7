"""Builds small models, and compares Bevel with references that share no code with it."""

import os

import numpy as np
import onnx
from onnx import helper, numpy_helper

import bevel
from bevel.compiler.pipeline import Pipeline, compile_model
from bevel.options import CompileOptions

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


class Graph:
    """`g.Relu(x)` adds a node, and returns its output's name. Arrays as operands are weights."""

    def __init__(self, opset=18, seed=0, prefix=""):
        self.opset, self.prefix = opset, prefix
        self.random = np.random.default_rng(seed)
        self.nodes, self.inputs, self.outputs, self.weights = [], [], [], []
        self.feed = {}
        self._count = 0

    def _name(self, hint):
        self._count += 1
        return f"{self.prefix}{hint}{self._count}"

    def normal(self, *shape):
        return np.asarray(self.random.standard_normal(shape), np.float32)

    def input(self, value, shape=None, name=None):
        """`value` is an array, or a tuple for a random one. `shape` may leave dimensions open."""
        array = self.normal(*value) if isinstance(value, tuple) else np.asarray(value)
        name = name or self._name("input")
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        shape = array.shape if shape is None else shape
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        self.feed[name] = array
        return name

    def weight(self, value):
        if value is None or isinstance(value, str):
            return value or ""
        array = np.float32(value) if isinstance(value, float) else np.asarray(value)
        self.weights.append(numpy_helper.from_array(array, self._name("weight")))
        return self.weights[-1].name

    def output(self, *names):
        self.outputs += names
        return self

    def __getattr__(self, operator):
        if not operator[0].isupper():
            raise AttributeError(operator)

        def add(*operands, outputs=1, name=None, **attributes):
            results = [self._name(operator) for _ in range(outputs)]
            inputs = [self.weight(operand) for operand in operands]
            self.nodes.append(helper.make_node(operator, inputs, results, name, **attributes))
            return results[0] if outputs == 1 else results

        return add

    def graph(self):
        outputs = [onnx.ValueInfoProto(name=name) for name in self.outputs]
        return helper.make_graph(self.nodes, "test", self.inputs, outputs, self.weights)

    def model(self):
        others = {node.domain for node in self.nodes} - {""}
        opsets = [
            helper.make_opsetid("", self.opset),
            *(helper.make_opsetid(one, 1) for one in others),
        ]
        return helper.make_model(self.graph(), opset_imports=opsets, ir_version=10)

    def save(self, path):
        onnx.save(self.model(), path)
        return path

    def load(self, threads=2, **options):
        return bevel.load(bevel.compile(self.model(), **options), threads=threads)

    def run(self):
        return list(self.load().run(self.feed).values())

    def expected(self, feed=None):
        return reference(self.model(), feed or self.feed)

    def check(self, tolerance=1e-5):
        assert_close(self.load().run(self.feed), self.expected(), tolerance)


def compile_for(model, target="host", shapes=None, **keywords):
    """Also for a target that has no name."""
    return compile_model(model, CompileOptions.of(target, shapes=shapes, **keywords))


def lowered(model, target, **keywords):
    pipeline = Pipeline(CompileOptions.of(target, **keywords))
    return pipeline.lower(pipeline.optimize(model))[0]


def reference(model, feed):
    return reference_runner(model)(feed)


def reference_runner(model):
    """From a feed to ONNX Runtime's outputs, with its graph optimizations off."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options)
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(None, feed), strict=True))


def assert_close(actual, expected, tolerance=1e-5):
    """Floats within `tolerance` of each output's largest value, and all else exactly."""
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        if wanted.dtype.kind != "f":
            np.testing.assert_array_equal(actual[name], wanted, name, strict=True)
            continue
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(
            actual[name], wanted, rtol=0, atol=tolerance * largest, err_msg=name, strict=True
        )


def floats(*values):
    return np.array(values, np.float32)


def kernel_operators(artifact):
    """The source operators of each kernel that an artifact calls."""
    manifest = artifact.manifest
    return [[manifest.nodes[node].operator for node in call.nodes] for call in manifest.kernels]


def kernel_kinds(artifact):
    """Such as "contract" and "map", for each kernel that an artifact calls."""
    return [call.function.partition("_")[0] for call in artifact.manifest.kernels]
