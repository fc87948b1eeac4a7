"""One record for each CPU family. Instruction sets are named here and nowhere else."""

from bevel.targets.catalogue import TARGETS, resolve
from bevel.targets.records import Instruction, Target

__all__ = ["TARGETS", "Instruction", "Target", "resolve"]
