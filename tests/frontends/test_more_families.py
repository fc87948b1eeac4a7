"""Sorting, detection, recurrence and spectra, at odder sizes than the node tests have."""

import math

import numpy as np
import pytest

import bevel
from tests.support import Graph, assert_close


def check_at(g, *feeds, tolerance=1e-5):
    model = g.load()
    for feed in (g.feed, *(dict(zip(g.feed, one, strict=True)) for one in feeds)):
        assert_close(model.run(feed), g.expected(feed), tolerance)


@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_inverse_and_hyperbolic_functions_keep_their_digits(kind):
    sizes = np.r_[
        0, 1, np.inf, np.nan, 10 ** np.linspace(-30, 30, 500), np.linspace(0, 3, 900), 89.3
    ]
    g, x = Graph(opset=29), np.r_[sizes, -sizes].astype(kind)
    names = ["Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Sinh", "Log1p", "Expm1"]
    given = g.input(x)
    for name, actual in zip(
        names, g.output(*(getattr(g, one)(given) for one in names)).run(), strict=True
    ):
        function = getattr(np, name.lower().replace("a", "arc", name[0] == "A"))
        with np.errstate(all="ignore"):
            expected = function(x.astype(np.longdouble)).astype(kind)
        np.testing.assert_allclose(actual, expected, rtol=5 * np.finfo(kind).eps, err_msg=name)


def test_gelu_keeps_its_digits_below_zero():
    g, x = Graph(opset=20), np.float32([*np.linspace(-5, 9, 3000), -30, 1e30, np.nan])
    expected = [one * math.erfc(-one / 2**0.5) / 2 for one in x.tolist()]
    (actual,) = g.output(g.Gelu(g.input(x))).run()
    np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=5e-7)
    np.testing.assert_allclose(actual, expected, rtol=2e-4, atol=1e-45)


@pytest.mark.parametrize("kind", [np.float32, np.int64])
def test_extremes_with_ties_and_a_count_from_data(kind):
    g = Graph()

    def rows(length):
        return g.random.integers(-20, 20, (2, length, 3)).astype(kind)

    x, count = g.input(rows(301), [2, "length", 3]), g.input(np.int64([200]))
    for largest in 0, 1:
        g.output(*g.TopK(x, count, axis=1, largest=largest, outputs=2))
        g.output(*g.TopK(x, [1], axis=1, largest=largest, outputs=2))
    check_at(g, (rows(1), np.int64([1])), (rows(64), np.int64([64])))
    with pytest.raises(bevel.InputError, match=r"TopK.* 302 of 301"):
        g.load().run(g.feed | {count: np.int64([302])})


@pytest.mark.parametrize("is_sorted", [0, 1])
def test_distinct_elements_and_rows(is_sorted):
    g = Graph()
    x = g.input(g.random.integers(0, 4, (150, 3)), ["rows", 3])
    g.output(*g.Unique(g.Mul(x, [1, 5, 25]), sorted=is_sorted, outputs=4))
    g.output(*g.Unique(x, axis=0, sorted=is_sorted, outputs=4))
    check_at(g, [np.int64([[2, 2, 2]])])


@pytest.mark.parametrize("is_centred", [0, 1])
def test_suppression(is_centred):
    g = Graph()

    def detections(count):
        boxes = g.random.uniform(0.1, 1, (2, count, 4)).astype("f")
        return boxes, g.random.random((2, 3, count), "f")

    boxes, scores = detections(200)
    given = g.input(boxes, [2, "boxes", 4]), g.input(scores, [2, 3, "boxes"])
    g.output(g.NonMaxSuppression(*given, [9], 0.3, 0.6, center_point_box=is_centred))
    check_at(g, detections(1), (boxes, scores / 2))


@pytest.mark.parametrize(
    ("operator", "gates", "options"),
    [
        (
            "RNN",
            1,
            {
                "activations": ["LeakyRelu", "Affine"],
                "activation_alpha": [0.3, 0.5],
                "activation_beta": [0.1],
            },
        ),
        ("GRU", 3, {"clip": 0.7}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("LSTM", 4, {"clip": 1.5}),
        ("LSTM", 4, {"input_forget": 1}),
    ],
)
def test_recurrent_layers_both_ways_with_lengths(operator, gates, options):
    g, size = Graph(), 19
    x, lengths = g.input((6, 3, 5), ["time", 3, 5]), g.input(np.int32([6, 2, 5]))
    weights = [g.normal(2, gates * size, width) / 4 for width in (5, size)]
    operands = [x, *weights, g.normal(2, 2 * gates * size), lengths, g.normal(2, 3, size)]
    operands += [g.normal(2, 3, size), g.normal(2, 3 * size)] * (operator == "LSTM")
    outputs = 2 + (operator == "LSTM")
    g.output(
        *getattr(g, operator)(
            *operands, hidden_size=size, direction="bidirectional", outputs=outputs, **options
        )
    )
    check_at(g, (g.normal(1, 3, 5), np.int32([1, 1, 1])), (g.normal(4, 3, 5), np.int32([4, 0, 1])))
    with pytest.raises(bevel.InputError, match=operator):
        g.load().run(g.feed | {lengths: np.int32([7, 1, 1])})


def test_determinants():
    g = Graph()
    x = np.stack([g.normal(9, 9), np.eye(9, dtype="f")[::-1], np.ones((9, 9), "f")])
    np.testing.assert_allclose(g.output(g.Det(g.input(x))).run()[0], np.linalg.det(x), rtol=1e-4)


def test_sampling_a_grid_that_leaves_the_image():
    g = Graph(opset=20)
    x, grid = g.input((2, 3, 5, 7)), g.input(2 * g.normal(2, 6, 9, 2))
    for corners, (mode, border) in enumerate(
        (mode, border)
        for mode in ("linear", "nearest", "cubic")
        for border in ("zeros", "border", "reflection")
    ):
        g.output(g.GridSample(x, grid, mode=mode, padding_mode=border, align_corners=corners % 2))
    check_at(g)
    wild = g.random.choice(np.float32([np.nan, np.inf, -1e30, 3e9]), (2, 6, 9, 2))
    assert len(g.load().run(g.feed | {grid: wild})) == 9


@pytest.mark.parametrize("declared", [None, ["n", 9, "h", "w"]])
def test_sampling_many_channels(declared):
    g = Graph()
    x = g.input((2, 9, 5, 6), declared)
    g.output(g.GridSample(x, g.input((2, 7, 11, 2))))
    g.output(
        g.RoiAlign(
            x, g.input(np.sort(abs(g.normal(3, 4))) * 3), [0, 1, 1], output_height=3, output_width=3
        )
    )
    g.check()


def test_regions():
    g = Graph(opset=17)
    corners = np.sort(g.random.uniform(-4, 30, (7, 2, 2)), 1).reshape(7, 4).astype("f")
    items = g.random.integers(0, 2, 7)
    x, regions, chosen = g.input((2, 3, 11, 13)), g.input(corners), g.input(items)
    for mode, ratio in ("avg", 0), ("max", 2):
        sizes = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
        g.output(g.RoiAlign(x, regions, chosen, mode=mode, sampling_ratio=ratio, **sizes))
    g.output(
        g.MaxRoiPool(
            x, g.input(np.c_[items, corners].astype("f")), pooled_shape=[2, 3], spatial_scale=0.5
        )
    )
    check_at(g)
    with pytest.raises(bevel.InputError, match=r"RoiAlign.*out of range"):
        g.load().run(g.feed | {chosen: items + 1})


def test_a_sequence_between_nodes():
    g = Graph()
    parts = g.SplitToSequence(g.OptionalGetElement(g.Optional(g.input((3, 4)))), axis=1, keepdims=0)
    parts = g.SequenceInsert(g.SequenceErase(parts, 0), g.Neg(g.SequenceAt(parts, -2)), 1)
    g.output(g.ConcatFromSequence(parts, axis=0, new_axis=1), g.SequenceLength(parts)).check()
    assert bevel.check(g.output(parts).model(), g.feed).passed


def test_draws_follow_their_probabilities():
    g, shares = Graph(), np.float32([0.1, 0, 0.6, 0.3])
    with np.errstate(divide="ignore"):
        classes = g.Multinomial(g.input(np.log(shares)[None] + 5), sample_size=20000, seed=1.0)
    classes, hits = g.output(
        classes, g.Bernoulli(g.input(np.tile(shares, (20000, 1))), seed=2.0)
    ).run()
    np.testing.assert_allclose(np.bincount(classes[0]) / 20000, shares, atol=0.015)
    np.testing.assert_allclose(hits.mean(0), shares, atol=0.015)


def test_a_standard_function_is_one_node_in_a_profile_and_serves_open_sizes():
    g = Graph(opset=23)
    x = g.input((2, 4, 5, 8), ["batch", 4, "tokens", 8])
    table = g.input((2, 5, 4), ["batch", "tokens", 4])
    g.output(g.RotaryEmbedding(x, table, g.Neg(table)))
    check_at(g, [g.normal(1, 4, 33, 8), g.normal(1, 33, 4)])
    nodes = bevel.compile(g.model()).manifest.nodes
    assert {node.operator for node in nodes} == {"RotaryEmbedding", "Neg"}


@pytest.mark.parametrize("keepdims", [0, 1])
def test_a_log_of_a_sum_of_exponentials_keeps_its_digits(keepdims):
    rows = [[0, -30, -31], [200, 199, 200], [-200, -201, -300], [1, 2, 3], [-np.inf] * 3]
    g, x = Graph(), np.float32([*rows, [np.inf, 0, 1], [np.nan, 0, 1]])
    given = g.input(x)
    total = g.ReduceSum(g.Exp(given), [1], keepdims=keepdims)
    g.output(g.Log(total), g.ReduceLogSumExp(given, [1], keepdims=keepdims), total)
    *results, sums = g.run()
    with np.errstate(all="ignore"):
        expected = np.logaddexp.reduce(x.astype(np.float64), 1, keepdims=bool(keepdims))
        np.testing.assert_allclose(sums.ravel(), np.exp(x).sum(1), rtol=1e-6)
    for actual in results:
        np.testing.assert_allclose(actual, expected.astype(np.float32), rtol=1e-6, strict=True)


@pytest.mark.parametrize("shape", [(3, 1000, 700), ("a", "b", 700)])
def test_finding_what_is_not_zero_takes_no_memory_for_each_element(shape):
    g = Graph()
    mask = g.random.random((3, 1000, 700)) < 0.001
    mask[-1, -1, -1] = mask[0, :7] = True
    g.output(g.NonZero(g.input(mask, shape, "mask")))
    g.output(g.Compress(g.input(np.arange(mask.size, dtype=np.int32)), g.input(mask.ravel())))
    g.check()
    artifact = bevel.compile(g.model(), typical_shapes={"mask": mask.shape})
    assert artifact.manifest.typical_arena_bytes < mask.size // 16


def test_forms_that_only_old_opsets_have():
    g = Graph(opset=7)
    statistics = [np.abs(g.normal(3, 4, 2)) for _ in range(4)]
    g.output(g.BatchNormalization(g.input((2, 3, 4, 2)), *statistics, spatial=0)).check()
    g = Graph(opset=10)
    g.output(g.Resize(g.input((1, 1, 10, 7)), np.float32([1, 1, 0.6, 1.5]))).check()


def test_interpolating_integers():
    g = Graph()
    for dtype, low in (np.uint8, 0), (np.int8, -128), (np.int32, -9999):
        x = g.input(g.random.integers(low, 127, (1, 2, 5, 6)).astype(dtype))
        g.output(g.Resize(x, None, None, [1, 2, 10, 3], mode="linear"))
    exact = g.expected()
    level = g.input(np.full((1, 1, 5, 6), 255, np.uint8))
    g.output(
        *(g.Resize(level, None, None, [1, 1, 11, 17], mode=one) for one in ("linear", "cubic"))
    )
    *actual, linear, cubic = g.run()
    assert_close(dict(zip(exact, actual, strict=True)), exact)
    assert (linear == 255).all()
    assert (cubic == 255).all()


def test_a_region_far_larger_than_its_feature_map():
    g = Graph(opset=16)
    regions = g.input(np.float32([[-9000, 1, 700, 4], [0, -30, 5, -9], [1, 1, 4, 4]]))
    g.output(g.RoiAlign(g.input((1, 2, 6, 7)), regions, [0, 0, 0], output_width=2))
    model, expected = g.load(), g.expected()[g.outputs[0]]
    np.testing.assert_allclose(*model.run(g.feed).values(), expected, 2e-3, 1e-6)


def test_rare_attributes():
    g = Graph()
    flags = [g.input(np.array(one, bool)) for one in ([0, 1, 0, 1], [1, 0, 0, 1])]
    for reduction in "add", "mul":
        g.output(g.ScatterElements(flags[0], [0, 0, 1, 3], flags[1], reduction=reduction))
    g.output(
        g.Celu(g.input((9,)), alpha=-2.0),
        g.LayerNormalization(g.input((2, 5)), g.normal(5), stash_type=16),
    )
    g.check()


def test_a_scattered_mean_of_integers_whose_sum_does_not_fit():
    g, big = Graph(opset=29), 2**63 - 1
    updates = g.input([big - 1, big - 3, -big, -4])
    g.output(g.ScatterElements(g.input([big, -big, 1, 7]), [0, 0, 1, 2], updates, reduction="mean"))
    assert g.run()[0].tolist() == [(3 * big - 4) // 3, -big, -2, 7]


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_counting_ngrams(mode):
    g, pool = Graph(), [[-7, 2**40, 1], [1, 1, -7, 1, 3, 2**40], [1, 3, 1, 1, 1, 1]]
    tokens = g.input(g.random.choice([-7, 1, 1, 3, 5, 2**40], (3, 40)), ["rows", "length"])
    options = {"min_gram_length": 1 + (mode == "TF"), "max_gram_length": 3, "max_skip_count": 2}
    options |= {"pool_int64s": np.concatenate(pool), "ngram_counts": [0, 3, 9], "mode": mode}
    options |= {"ngram_indexes": g.random.permutation(8), "weights": np.linspace(1, 2, 8)}
    check_at(g.output(g.TfIdfVectorizer(tokens, **options)), [np.array([[1, 1]])])


@pytest.mark.parametrize("opset", [7, 9])
def test_what_onnx_runtime_keeps_in_old_opsets(opset):
    g, pair = Graph(opset=opset), {"alpha": 1.5, "beta": -0.75}
    x = g.input((2, 3, 6, 7), ["n", 3, "h", "w"])
    g.output(g.Affine(x, **pair), g.ScaledTanh(x, **pair), g.ParametricSoftplus(x, **pair))
    g.output(g.Scale(x, scale=3.0), g.ImageScaler(x, scale=0.5, bias=[1.0, 2.0, 3.0]))
    g.output(g.Crop(x, border=[1, 2, 3, 0]), g.Crop(x, border=[2, 1, 0, 0], scale=[2, 4]))
    g.output(g.DynamicSlice(x, [1, -4], [9, -1], [1, 3]), g.ThresholdedRelu(x, alpha=0.5))
    g.output(g.LayerNormalization(x, g.normal(7), g.normal(7)), g.MeanVarianceNormalization(x))
    if opset < 9:
        for across, scaled in (0, 0), (1, 0), (1, 1):
            options = {"across_channels": across, "normalize_variance": scaled}
            g.output(g.MeanVarianceNormalization(x, **options))
    check_at(g)


def test_recurrent_weights_of_open_size():
    g = Graph()
    x, weights = g.input((3, 2, 4)), g.input((1, 15, 4), [1, "gates", 4])
    check_at(g.output(g.GRU(x, weights, g.input((1, 15, 5), [1, "gates", "n"]), hidden_size=5)))


def test_a_check_does_not_blame_bevel_for_the_references_error_in_low_scores():
    g, logits = Graph(), np.linspace(-17, -12, 40, dtype=np.float32)
    g.output(g.Sigmoid(g.input(logits)))
    (scores,) = g.load().run(g.feed).values()
    np.testing.assert_allclose(scores, 1 / (1 + np.exp(-logits.astype(np.float64))), rtol=1e-5)
    assert bevel.check(g.model(), g.feed).passed
