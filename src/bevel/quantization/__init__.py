"""From a float model and samples to a quantized model of the same format.

`session` has the steps in order. Each format has a `Rewriter`, which finds the layers and writes
the new model; all else works on the names of tensors. `weight_only` narrows the weights alone.
"""
