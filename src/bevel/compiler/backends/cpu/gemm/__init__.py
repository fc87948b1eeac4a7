"""The direct GEMM, and the microkernels that Winograd, Strassen and attention share with it."""
