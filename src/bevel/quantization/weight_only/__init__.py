"""Narrows the weights of an ONNX model, and leaves its activations in float.

`session` has the steps in order: find the weights, round each, and write it back.
"""
