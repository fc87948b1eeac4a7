"""What `benchmark` and `profile` return."""

from __future__ import annotations

import statistics
from dataclasses import dataclass


@dataclass(frozen=True)
class Timing:
    """Seconds for one run."""

    samples: tuple[float, ...]
    shapes: dict[str, tuple[int, ...]]  # Of the inputs that were used.

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def mean(self) -> float:
        return statistics.fmean(self.samples)

    @property
    def min(self) -> float:
        return min(self.samples)

    @property
    def max(self) -> float:
        return max(self.samples)

    @property
    def std(self) -> float:
        return statistics.pstdev(self.samples)

    def __repr__(self) -> str:
        median, least, most = (1e3 * value for value in (self.median, self.min, self.max))
        spread = f"{least:.4g} to {most:.4g} ms in {len(self.samples)} samples"
        return f"<bevel.Timing: median {median:.4g} ms, {spread}>"


@dataclass(frozen=True)
class ProfileRow:
    """One place in the model that calls a kernel. In a loop, its figures cover all rounds."""

    name: str
    nodes: tuple[str, ...]  # The source nodes that were fused into it.
    operators: tuple[str, ...]  # Of each of those.
    shape: tuple[int | str, ...]  # Of its result.
    seconds: float
    operations: int  # Multiplications and additions in matrix products and convolutions.
    bytes: int  # The size of all the tensors that it reads and writes.


@dataclass(frozen=True, repr=False)
class Profile:
    rows: tuple[ProfileRow, ...]  # In the order of running.
    whole: Timing  # Of the same runs, from the call to its return.
    peak_operations_per_second: float  # Measured: float32, on the threads in use.

    @property
    def seconds(self) -> float:
        """The sum over the rows."""
        return sum(row.seconds for row in self.rows)

    def __repr__(self) -> str:
        times = f"{1e3 * self.seconds:.4g} ms of {1e3 * self.whole.median:.4g} ms"
        return f"<bevel.Profile: {len(self.rows)} kernels take {times}>"
