"""What detectors and MediaPipe's models end with."""

import struct

import pytest

import bevel
from tests.support import assert_close
from tests.support.tflite import Flat

BOXES = 60


def postprocess(f, **options):
    is_real = f.kind == "float32"
    codes = f.input((1, BOXES, 6), quantization=None if is_real else (0.03, 130))
    scores = f.input((1, BOXES, 4), quantization=None if is_real else (1 / 64, 0))
    anchors = f.random.uniform(0.3, 0.7, (BOXES, 4))
    anchors = f.constant(anchors * (1 if is_real else 256), f.kind, None if is_real else (2**-8, 0))
    options = {
        **{"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 6.0, "num_classes": 3},
        **{"nms_score_threshold": 1.5, "nms_iou_threshold": 0.3, "max_classes_per_detection": 1},
        **options,
    }
    f.several(
        "TFLite_Detection_PostProcess", [codes, scores, anchors], [((), "float32")] * 4, options
    )


@pytest.mark.parametrize("kind", ["float32", "uint8"])
def test_postprocessing(kind):
    f = Flat(kind)
    postprocess(f, max_detections=5)
    postprocess(f, max_detections=12, use_regular_nms=True, detections_per_class=3)
    if kind == "float32":  # LiteRT's order among a box's equal scores is not defined.
        postprocess(f, max_detections=4, max_classes_per_detection=2, num_classes=4)
        postprocess(f, max_detections=90, use_regular_nms=True)
    f.check("litert")


def test_rows_past_the_last_detection_are_zeros():
    """The references leave them as they were."""
    f = Flat()
    postprocess(f, max_detections=BOXES, nms_score_threshold=3.7)
    feed = f.feed()
    *expected, (count,) = f.reference("litert")(feed).values()
    with bevel.load(bevel.compile(f.contents())) as model:
        *actual, (found,) = model.run(feed).values()
    assert 0 < found == count < BOXES
    for ours, theirs in zip(actual, expected, strict=True):
        theirs[:, int(count) :] = 0
        assert_close({"rows": ours}, {"rows": theirs})


def test_suppression():
    f = Flat()
    boxes, scores = f.input((BOXES, 4)), f.input((BOXES,))
    limits = f.input((), low=0.1, high=0.6), f.constant(0.5, "float32")
    inputs = [boxes, scores, f.constant(40), *limits]
    f.several("NON_MAX_SUPPRESSION_V4", inputs, [((40,), "int32"), ((), "int32")])
    inputs[2] = f.input((), "int32", low=0, high=30)
    for sigma in 0, 0.4:
        results = [((), "int32"), ((), "float32"), ((), "int32")]
        f.several("NON_MAX_SUPPRESSION_V5", [*inputs, f.constant(sigma, "float32")], results)
    f.check("litert", runs=6)


def test_mediapipe_operators():
    f = Flat()
    x, name = f.input((1, 4, 6, 3)), "Convolution2DTransposeBias"
    for padding, side, shape in (1, 2, (1, 8, 12, 5)), (1, 4, (1, 8, 12, 5)), (2, 3, (1, 9, 13, 5)):
        weights = f.weights((5, side, side, 3))
        f(name, [x, weights, f.bias(x, weights, 5)], shape, struct.pack("<3i", padding, 2, 2))
    options = struct.pack("<10i", 2, 2, 2, 2, 2, *[0] * 5)
    maxima, positions = (f.tensor((1, 2, 3, 3)) for _ in "ab")
    ties = f("FLOOR", [x], (1, 4, 6, 3), inner=True)
    f.add("MaxPoolingWithArgmax2D", [ties], [maxima, positions], options)
    f("MaxUnpooling2D", [maxima, positions], (1, 4, 6, 3), options)
    f.check("optimized")


def test_suppression_of_fewer_boxes_than_are_asked_for():
    f = Flat()
    limits = f.constant(0.5, "float32"), f.constant(-9.0, "float32")
    for boxes, most in (1, 3), (5, 1), (5, 0):
        inputs = [f.input((boxes, 4)), f.input((boxes,)), f.constant(most), *limits]
        f.several("NON_MAX_SUPPRESSION_V4", inputs, [((most,), "int32"), ((), "int32")])
    f.check("litert")
