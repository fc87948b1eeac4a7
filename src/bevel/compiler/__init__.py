"""From a model to an artifact. `pipeline.py` has the stages in order."""
