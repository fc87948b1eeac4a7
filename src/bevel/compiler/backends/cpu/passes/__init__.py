"""Graph passes that only a CPU with caches gains by."""
