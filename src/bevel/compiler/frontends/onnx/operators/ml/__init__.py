"""The domain `ai.onnx.ml`, as skl2onnx and onnxmltools write it.

Its specification leaves much open, above all for two classes. There ONNX Runtime is followed.
"""

from bevel.compiler.frontends.onnx.operators.ml import features, linear, svm, trees

__all__ = ["features", "linear", "svm", "trees"]
