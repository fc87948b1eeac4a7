"""Counts the instructions in the inner loops of contractions, in the disassembly of Arm code."""

import re
import shutil
import subprocess
import tempfile
from typing import NamedTuple

import bevel

OBJDUMPS = {
    "aarch64-linux": shutil.which("aarch64-linux-gnu-objdump"),
    "armv7-linux": shutil.which("arm-linux-gnueabihf-objdump"),
}
INTEGER_TARGETS = ("aarch64-linux+dotprod", "aarch64-linux+i8mm")
_MULTIPLY = re.compile(r"(?:fmla|vmla|smlal|sdot).*\]$|smmla")
_ANY_MULTIPLY = re.compile(r"fmla|vmla|vfma")  # A stencil also multiplies by whole vectors.
_BRANCH = re.compile(r"(?:b\.?(?:eq|ne|cc|cs|lo|hs|mi|pl|hi|ls|ge|lt|gt|le)?|[ct]bn?z)\s.*?(\w+) <")
_ON_STACK = re.compile(r"(?:ld|st)\w+\s+q.*\[sp|v(?:ld|st).*\bsp\b|add\s+\w+, sp")


class Loop(NamedTuple):
    kernel: str
    instructions: int
    multiply_adds: int
    vector_spills: int
    is_fallback: bool  # Winograd's, for the rare patch. Its own loops prefetch, and this does not.

    @property
    def share(self) -> float:
        return self.multiply_adds / self.instructions


def inner_loops(artifact: bevel.Artifact) -> list[Loop]:
    """Those along the depth of a register tile: they multiply by a lane, and store no result."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(artifact.code)
        file.flush()
        command = [
            OBJDUMPS[artifact.target.partition("+")[0]],
            "-d",
            "--no-show-raw-insn",
            file.name,
        ]
        listing = subprocess.check_output(command, text=True)
    found = []
    # A kernel's parts have its name before their own.
    kinds = "contract|winograd|strassen|dispatch|stencil|attention|lines"
    function = rf"<((?:{kinds})_[0-9a-f]{{8}}x*)\w*>:\n((?:.+\n)+)"
    for kernel, text in re.findall(function, listing):
        multiply = _ANY_MULTIPLY if kernel.startswith("stencil") else _MULTIPLY
        for body in _straight_loops(text):
            count = sum(bool(multiply.match(line)) for line in body)
            spills = sum(bool(_ON_STACK.match(line)) for line in body)
            is_whole_tile = any(re.match(r"v?st(?!.*\bsp\b)", line) for line in body)
            prefetches = any(line.startswith(("prf", "pld")) for line in body)
            loop = Loop(kernel, len(body), count, spills, "winograd" in kernel and not prefetches)
            found += [loop] * (count >= 8 and not is_whole_tile)
    return found


def _straight_loops(text: str) -> list[list[str]]:
    """From the target of a backward branch to that branch, with no other branch between."""
    loops, run = [], {}
    for address, instruction in re.findall(r"^\s*(\w+):\s+(.*?)\s*$", text, re.MULTILINE):
        run[address] = instruction
        if branch := _BRANCH.match(instruction):
            if branch[1] in run:
                loops.append(list(run.values())[list(run).index(branch[1]) :])
            run = {}
    return loops
