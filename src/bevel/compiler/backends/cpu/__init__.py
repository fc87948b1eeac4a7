"""The back end for CPUs with caches, threads and an operating system."""
