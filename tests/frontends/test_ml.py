"""The operators of `ai.onnx.ml`, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import bevel
from tests.support import Graph, assert_close, floats, kernel_kinds, reference
from tests.support.forests import EDGES, FEATURES, forest, rows_at_edges

ML = {"domain": "ai.onnx.ml"}
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]


def model_of(g, version=3):
    model = g.model()
    model.opset_import[1].version = version
    return model


def check(g, version=3, tolerance=1e-5, **options):
    model = model_of(g, version)
    actual = bevel.load(bevel.compile(model, **options), threads=2).run(g.feed)
    assert_close(actual, reference(model, g.feed), tolerance)


def edgy_input(g, rows=200):
    return g.input(rows_at_edges(g.random, rows), ["rows", FEATURES])


def test_regression_trees():
    g = Graph()
    x, draw = edgy_input(g), g.random.standard_normal
    leaves = {
        "one": (1, lambda _: {0: draw()}),
        "all": (19, lambda _: dict(enumerate(draw(19)))),
        "by tree": (4, lambda tree: {tree % 3 + 1: draw()}),
        "any": (6, lambda _: {int(g.random.integers(6)): draw()}),
    }
    cases = zip(
        ["one", "one", "all", "by tree", "by tree", "any", "any"],
        ["SUM", "MAX", "AVERAGE", "SUM", "MIN", "MIN", "MAX"],
        ["LOGISTIC", "NONE", "SOFTMAX", "SOFTMAX_ZERO", "NONE", "LOGISTIC", "NONE"],
        strict=True,
    )
    for kind, function, transform in cases:
        targets, scores = leaves[kind]
        options = forest(g.random, "target", scores) | {"post_transform": transform}
        options |= {"base_values": draw(targets).tolist()} if kind in ("one", "all") else {}
        g.output(
            g.TreeEnsembleRegressor(
                x, n_targets=targets, aggregate_function=function, **options, **ML
            )
        )
    check(g)


def test_trees_of_doubles_tell_apart_what_floats_cannot():
    g, close = Graph(), 1 + np.arange(6) * 1e-12
    x = g.input(g.random.choice([*close, np.nan], (50, FEATURES)))
    trees = forest(g.random, "target", lambda _: {0: g.random.random()}, thresholds=close)
    for name in "nodes_values", "target_weights":
        trees[f"{name}_as_tensor"] = numpy_helper.from_array(np.array(trees.pop(name)))
    check(g.output(g.TreeEnsembleRegressor(x, n_targets=1, **trees, **ML)))


def classifier(g, x, labels, scores, **options):
    trees = forest(g.random, "class", scores, trees=options.pop("trees", 3), depth=3)
    g.output(
        *g.TreeEnsembleClassifier(x, outputs=2, classlabels_int64s=labels, **trees, **options, **ML)
    )


def test_classification_trees():
    g = Graph()
    x, draw, labels = edgy_input(g), g.random.standard_normal, [7, -1, 30]
    classifier(g, x, labels, lambda _: dict(enumerate(draw(3))), post_transform="SOFTMAX")
    classifier(g, x, labels, lambda tree: {tree % 3: draw()}, base_values=[0.5, 0.0, 1.0], trees=7)
    # A class that a row has no score for does not win, even over negative scores.
    classifier(g, x, labels, lambda _: {int(g.random.integers(3)): -g.random.random()})
    integers = g.input(g.random.integers(-2, 4, (9, FEATURES)))
    classifier(
        g,
        integers,
        labels,
        lambda _: dict(enumerate(g.random.random(3) / 9)),
        post_transform="PROBIT",
    )
    check(g)


@pytest.mark.parametrize("base", [[], [0.125], [0.125, 0.25]], ids=len)
def test_two_classes_of_trees(base):
    g = Graph()
    x, draw, share = edgy_input(g, 40), g.random.standard_normal, g.random.random
    options = {"base_values": base} if base else {}
    for transform in "NONE", "LOGISTIC":
        classifier(g, x, [3, 7], lambda _: {0: share() / 3}, post_transform=transform, **options)
        classifier(g, x, [3, 7], lambda _: {0: draw()}, post_transform=transform, **options)
    classifier(g, x, [0, 1], lambda _: dict(enumerate(draw(2))), **options)
    check(g)


def test_tied_votes_fall_as_in_onnx_runtime():
    g = Graph()
    x = edgy_input(g, 300)
    classifier(g, x, [0, 1], lambda _: {0: g.random.integers(2) / 50}, trees=50)
    classifier(
        g, x, [0, 1, 2], lambda _: dict(enumerate(np.eye(3)[g.random.integers(3)] / 30)), trees=30
    )
    assert (np.abs(g.expected()[g.outputs[1]][:, 1] - 0.5) < 1e-5).any()
    check(g, tolerance=0)


def chain(count, **more):
    """One tree whose every branch has a leaf on one side: it gives the count of splits below x."""
    steps = np.arange(count)
    return {
        "n_targets": 1,
        "tree_roots": [0],
        "nodes_modes": numpy_helper.from_array(np.zeros(count, np.uint8)),
        "nodes_featureids": [0] * count,
        "nodes_splits": numpy_helper.from_array(np.float32(steps)),
        "nodes_truenodeids": steps.tolist(),
        "nodes_trueleafs": [1] * count,
        "nodes_falsenodeids": (steps + 1).tolist(),
        "nodes_falseleafs": [0] * (count - 1) + [1],
        "leaf_targetids": [0] * (count + 1),
        "leaf_weights": numpy_helper.from_array(np.arange(count + 1, dtype=np.float32)),
    } | more


def test_deep_trees_and_many_trees_cost_no_code():
    g, tenths = Graph(), numpy_helper.from_array(floats(0.7, 0.1))
    x = g.input(floats(-1, 0.5, 1999.5, 9999, np.nan)[:, None])
    g.output(g.TreeEnsemble(x, **chain(3000), **ML))
    g.output(g.TreeEnsemble(x, **chain(1, tree_roots=[0] * 50_001, leaf_weights=tenths), **ML))
    artifact = bevel.compile(model_of(g, 5))
    deep, many = bevel.load(artifact).run(g.feed).values()
    np.testing.assert_array_equal(deep.ravel(), [0, 1, 2000, 3000, 3000])
    np.testing.assert_allclose(many.ravel(), 50_001 * np.array([0.7, *[0.1] * 4]), 1e-4)
    assert kernel_kinds(artifact).count("traverse") == 2
    assert len(artifact.code) < 40_000


def test_trees_that_test_membership():
    g, sets = Graph(), floats(1, 3, -2, np.nan, 0.5, 1 + 2**-23, np.nan, np.inf, np.nan)
    x = g.input(floats(*EDGES, np.nan)[:, None])
    modes, members = numpy_helper.from_array(np.uint8([6, 6, 1, 6])), numpy_helper.from_array(sets)
    for missing in [0, 0, 0, 0], [0, 1, 0, 0]:
        trees = chain(4, nodes_modes=modes, membership_values=members, n_targets=2)
        trees |= {"leaf_targetids": [0, 1, 1, 0, 1], "nodes_missing_value_tracks_true": missing}
        g.output(g.TreeEnsemble(x, **trees, **ML))
    model = model_of(g, 5)  # ONNX Runtime takes only sets of integers.
    expected = dict(zip(g.outputs, ReferenceEvaluator(model).run(None, g.feed), strict=True))
    assert_close(bevel.load(bevel.compile(model)).run(g.feed), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_falsenodeids": [1, 0, 3]}, "cycle"),
        ({"nodes_falsenodeids": [1, 3, 3]}, "nodes_falsenodeids has 3"),
        ({"nodes_featureids": [0, 2, 0]}, "need 3 features, and a row has 2"),
        ({"nodes_featureids": [0, -1, 0]}, "nodes_featureids has -1"),
        ({"leaf_targetids": [0, 0, 1, 0]}, "leaf_targetids has 1"),
        ({"nodes_trueleafs": [1]}, "nodes_trueleafs has 1 elements, not 3"),
    ],
)
def test_damaged_trees_are_refused(change, message):
    g = Graph()
    g.output(g.TreeEnsemble(g.input((1, 2)), **chain(3, **change), **ML))
    with pytest.raises(bevel.ModelError, match=message):
        bevel.compile(model_of(g, 5))


def numbers(g, count, scale=1):
    return (g.normal(count) * scale).tolist()


def test_linear_models():
    g = Graph()
    x, doubles = g.input((9, 4), ["rows", 4]), g.input(np.float64(g.normal(4)))
    for transform in TRANSFORMS:
        weights = {"coefficients": numbers(g, 12, 0.02), "intercepts": [0.2, 0.25, 0.8], **ML}
        g.output(g.LinearRegressor(x, targets=3, post_transform=transform, **weights))
    g.output(g.LinearRegressor(x, coefficients=numbers(g, 4), post_transform="LOGISTIC", **ML))
    for given, height, labels in (
        (x, 3, [5, 2, 9]),
        (x, 2, [4, 1]),
        (x, 1, [4, 1]),
        (doubles, 3, [0, 1, 2]),
    ):
        weights = {"coefficients": numbers(g, 4 * height), "intercepts": numbers(g, height), **ML}
        g.output(
            *g.LinearClassifier(
                given, outputs=2, classlabels_ints=labels, post_transform="LOGISTIC", **weights
            )
        )
    check(g)


def support_vectors(g, kernel, counts, *, has_probabilities=False):
    total, pairs = sum(counts), len(counts) * (len(counts) - 1) // 2
    platt = {"prob_a": numbers(g, pairs), "prob_b": numbers(g, pairs)} if has_probabilities else {}
    return platt | {
        "classlabels_ints": list(range(10, 10 + len(counts))),
        "coefficients": numbers(g, total * (len(counts) - 1)),
        "kernel_params": [0.3, 0.5, 3.0],
        "kernel_type": kernel,
        "rho": numbers(g, pairs, 0.2),
        "support_vectors": numbers(g, 4 * total),
        "vectors_per_class": counts,
    }


def test_support_vector_machines():
    g = Graph()
    x, unused = g.input((30, 4), ["rows", 4]), {"kernel_params": [0.0] * 3}
    for options in (
        support_vectors(g, "RBF", [3, 1, 4, 2], has_probabilities=True),
        support_vectors(g, "POLY", [2, 5, 3]),
        support_vectors(g, "SIGMOID", [2, 3]),
        support_vectors(g, "LINEAR", [2, 3], has_probabilities=True),
        {"classlabels_ints": [3, 1], "coefficients": numbers(g, 8), "rho": [0.1]} | unused,
    ):
        g.output(*g.SVMClassifier(x, outputs=2, **options, **ML))
    vectors = {"n_supports": 5, "support_vectors": numbers(g, 20), "coefficients": numbers(g, 5)}
    for one_class in 0, 1:
        kernel = {"kernel_type": "RBF", "kernel_params": [0.2, 0.0, 0.0], "one_class": one_class}
        g.output(g.SVMRegressor(x, rho=[0.1], **vectors, **kernel, **ML))
    g.output(g.SVMRegressor(x, rho=[0.1], n_supports=0, coefficients=numbers(g, 4), **unused, **ML))
    check(g)


def test_features():
    g = Graph()
    x = g.input(np.float32([[1, -4, 2], [0, 0, 0], [-1, -2, -3]]), ["rows", 3])
    gaps, whole = (
        g.input(floats(np.nan, 2.7, -1)[None]),
        g.input(np.array([[3, -1], [7, 3], [0, 9]])),
    )
    g.output(g.Scaler(x, offset=[1.0, 2.0, 3.0], scale=[0.5, 2.0, -1.0], **ML))
    g.output(g.Scaler(whole, offset=[0.5], scale=[3.0], **ML), g.Binarizer(x, threshold=-1.0, **ML))
    g.output(*(g.Normalizer(x, norm=norm, **ML) for norm in ("MAX", "L1", "L2")))
    g.output(
        g.Imputer(gaps, replaced_value_float=np.nan, imputed_value_floats=[5.0, 6.0, 7.0], **ML)
    )
    g.output(g.Imputer(whole, replaced_value_int64=3, imputed_value_int64s=[-8], **ML))
    picks = g.input(np.array([[2], [0]]))
    g.output(*(g.ArrayFeatureExtractor(one, picks, **ML) for one in (x, np.int32([4, 5, 6]))))
    g.output(g.FeatureVectorizer(x, g.Cast(whole, to=1), inputdimensions=[2, 3], **ML))
    g.output(*(g.OneHotEncoder(one, cats_int64s=[7, 2, -1, 3], **ML) for one in (whole, x)))
    keys = g.random.permutation(range(-9, 9)).tolist()
    g.output(g.LabelEncoder(whole, keys_int64s=keys, values_floats=numbers(g, 18), **ML))
    g.output(
        g.LabelEncoder(
            gaps, keys_floats=[-1.0, np.nan], values_int64s=[4, 5], default_int64=6, **ML
        )
    )
    tensors = {"keys": np.array([9, 3]), "values": np.array([0.1, 0.2]), "default": np.array([0.3])}
    tensors = {f"{name}_tensor": numpy_helper.from_array(one) for name, one in tensors.items()}
    check(g.output(g.LabelEncoder(whole, **tensors, **ML)), 4)


def test_an_unknown_category_fails_the_run_where_the_model_says_so():
    g = Graph()
    x = g.input(np.array([1, 2]))
    model = g.output(g.OneHotEncoder(x, cats_int64s=[2, 1], zeros=0, **ML)).load()
    assert_close(model.run(g.feed), g.expected())
    with pytest.raises(bevel.BevelError, match="none of its categories"):
        model.run(np.array([1, 3]))


@pytest.mark.parametrize("opset", [None, 1])
def test_converters_may_declare_an_old_standard_opset_or_none(opset):
    g = Graph(opset or 1)
    y = g.Binarizer(g.input((2, 3)), **ML)
    model = g.output(g.Identity(y) if opset else y).model()
    del model.opset_import[: opset is None]
    assert_close(bevel.load(bevel.compile(model)).run(g.feed), reference(model, g.feed))
