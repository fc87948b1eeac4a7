"""TopK, Unique, NonZero and non-maximum suppression, as one kind of kernel."""
