"""The tuner. It times candidates inside the real model, one for each of many kernels at once.

So weights are as cold, and neighbours as near, as they will be in use, and one build and one
profile judge dozens of candidates.
"""
