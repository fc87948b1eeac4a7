"""Runs artifacts, here or on a device. It imports no front end, pass or kernel generator."""

from bevel.runtime.model import Model, load

__all__ = ["Model", "load"]
