"""Nests, the emitter, GEMM analysis and packing, the map generator and the C printer."""
