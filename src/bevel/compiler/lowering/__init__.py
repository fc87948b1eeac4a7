"""From a graph to a module: kernels for the nodes, places for the tensors, and entry points."""
