"""Kernels that sweep one row several times, as an FFT does."""
