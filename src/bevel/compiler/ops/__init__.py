"""Tensor operations, each defined once in the graph's primitives, for all front ends."""
