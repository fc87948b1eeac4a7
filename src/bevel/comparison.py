"""What `check` returns."""

from __future__ import annotations

from dataclasses import asdict, dataclass

from bevel.report import notebook

DEFAULT_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Difference:
    """How one tensor compares with the reference."""

    tensor: str
    node: str  # The node that gives it.
    operator: str
    # The largest difference, as a share of the reference's largest finite value. It is infinite
    # where shapes, integers, infinities or NaN do not match.
    error: float
    passed: bool


@dataclass(frozen=True)
class Comparison:
    reference: str  # Its name and version.
    tolerance: float
    shapes: dict[str, tuple[int, ...]]  # Of the inputs that were used.
    outputs: tuple[Difference, ...]
    # If an output differs, the first layer that does. None if it goes once layers are kept apart.
    first_difference: Difference | None

    @property
    def passed(self) -> bool:
        return all(output.passed for output in self.outputs)

    def __bool__(self) -> bool:
        return self.passed

    def _repr_html_(self) -> str:
        return notebook.comparison(asdict(self))
