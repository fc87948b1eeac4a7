"""The flags that `quantize` and `compile --calibrate` share."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from bevel.cli import options
from bevel.datafiles.images import Normalization
from bevel.options import CompileOptions
from bevel.results import QuantizationErrors
from bevel.support.progress import Progress

if TYPE_CHECKING:
    from bevel.quantization.session import QuantizationRequest


@dataclass(frozen=True)
class CalibrationFlags:
    """None is the default."""

    mean: options.Mean = None
    std: options.Deviation = None
    bits: options.Bits = None
    method: options.Method = None
    percentile: options.Percentile = None
    bias_correction: options.BiasCorrection = None
    keep_float: options.KeepFloat = None
    max_error: options.MaxError = None
    integer_io: options.IntegerEnds = None
    report: options.ErrorReport = None

    def _given(self) -> dict[str, Any]:
        return {name: one for name, one in vars(self).items() if one is not None}

    def applied(
        self,
        data: Path | None,
        model: str,
        settings: CompileOptions,
        progress: Progress,
    ) -> tuple[object, QuantizationErrors | None]:
        """The model to compile and, if it was quantized on `data`, its errors."""
        if data is None:
            if flag := next(iter(self._given()), None):
                raise typer.BadParameter(f"--{flag.replace('_', '-')} goes with --calibrate.")
            return model, None
        from bevel.quantization.session import quantize_model  # Slow to import.

        return quantize_model(model, self.request(data), settings, progress)

    def request(self, data: Path | None) -> QuantizationRequest:
        from bevel.quantization.session import QuantizationRequest  # Slow to import.

        choices = {name: one for name, one in self._given().items() if name != "report"}
        numbers = (
            options.parse_numbers(choices.pop(one, None), f"--{one}") for one in ("mean", "std")
        )
        normalization = Normalization(*numbers)
        if (
            self.percentile is not None
            and choices.setdefault("method", "percentile") != "percentile"
        ):
            raise typer.BadParameter("--percentile goes with --method percentile.")
        return QuantizationRequest(data, normalization, **choices)
