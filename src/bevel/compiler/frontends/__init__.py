"""Readers that turn a model file into a graph."""
