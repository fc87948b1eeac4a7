"""The public functions that need the compiler. They import it when called, so `load` never does."""

from __future__ import annotations

import difflib
import inspect
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from bevel.artifact import Artifact
from bevel.artifact.manifest import RecordUse
from bevel.artifact.shapes import GivenShapes
from bevel.comparison import DEFAULT_TOLERANCE, Comparison
from bevel.devices import Device, connect
from bevel.devices.transports.local import WITHOUT_STORE
from bevel.files import as_path
from bevel.options import Selection
from bevel.progress import progress_bar
from bevel.quantised import Quantization
from bevel.records import read_records
from bevel.report import wording
from bevel.targets import Target, TargetName, resolve, with_budgets, with_precision
from bevel.tuned import Tuning


def compile(
    model: object,
    *,
    target: str = "host",
    shapes: GivenShapes | None = None,
    typical_shapes: GivenShapes | None = None,
    signature: str | None = None,
    outputs: Sequence[str] | None = None,
    threads: int | None = None,
    dump: str | os.PathLike[str] | None = None,
    records: str | os.PathLike[str] | None = None,
    precision: str = "fp32",
    ram: int | str | None = None,
    flash: int | str | None = None,
    calibrate: object = None,
    **calibration: Any,
) -> Artifact:
    """Compiles an ONNX or TFLite model to native code.

    `model` is a path, `hf:OWNER/REPO/FILE[@REVISION]`, bytes, an `onnx.ModelProto`, or what
    `torch.onnx.export` returns. `shapes` fixes open dimensions, by the name of an input or of a
    dimension; the others stay open. `typical_shapes` and `threads` are hints that bind nothing.
    `signature` chooses a function of a TFLite file, and `outputs` ends the model at those tensors.
    `dump` is a folder to write each stage's result to. `records` is a file from `tune`.
    `precision="bf16"` rounds the operands of products with weights, on CPUs where that is faster.
    `ram` and `flash` are a microcontroller's budgets: bytes, or text such as "128K".
    With `calibrate`, a float model is first quantised on that data, by the keywords of `quantize`.
    """
    from bevel.reuse import compile_or_reuse

    _refuse_without_data(compile, calibrate, calibration)
    model = Selection.of(signature, outputs).within(model)
    target = _budgeted(target, ram, flash)
    if calibrate is not None:
        sizes = {"shapes": shapes, "typical_shapes": typical_shapes}
        machine = with_precision(resolve(target), precision)
        model = _calibrated(model, calibrate, sizes, threads, machine, False, **calibration)
    artifact = compile_or_reuse(
        model,
        target=target,
        shapes=shapes,
        typical_shapes=typical_shapes,
        threads=threads,
        dump=dump,
        records=records,
        precision=precision,
    )
    _warn_of_unused(artifact._manifest.records)
    return artifact


def export(
    model: object,
    folder: str | os.PathLike[str],
    *,
    prefix: str = "model",
    target: str | Sequence[str] = "host",
    shapes: GivenShapes | None = None,
    typical_shapes: GivenShapes | None = None,
    signature: str | None = None,
    outputs: Sequence[str] | None = None,
    threads: int | None = None,
    records: str | os.PathLike[str] | None = None,
    precision: str = "fp32",
    ram: int | str | None = None,
    flash: int | str | None = None,
    calibrate: object = None,
    **calibration: Any,
) -> list[Path]:
    """Writes a model as C, with a header, a CMake file and an example, and gives the files' paths.

    For Linux and Android it also writes a shared library, and `target` may be several feature sets
    of one architecture. `prefix` begins every name. The other arguments are those of `compile`.
    """
    from bevel.exporting import Order, export_model

    _refuse_without_data(export, calibrate, calibration)
    model = Selection.of(signature, outputs).within(model)
    order = Order.of(folder, prefix, target, precision, ram, flash)
    sizes = {"shapes": shapes, "typical_shapes": typical_shapes}
    if calibrate is not None:
        model = _calibrated(model, calibrate, sizes, threads, order.targets[0], True, **calibration)
    result = export_model(model, order, sizes, records, threads)
    for variant in result.variants:
        _warn_of_unused(variant.manifest.records)
    return result.paths


def _refuse_without_data(
    function: Callable[..., object], data: object, calibration: dict[str, Any]
) -> None:
    if data is None and calibration:
        raise TypeError(_unexpected_keyword(function, next(iter(calibration))))


def _unexpected_keyword(function: Callable[..., object], keyword: str) -> str:
    own, name = inspect.signature(function).parameters, function.__name__
    if keyword in inspect.signature(quantize).parameters:
        return f"{name}() takes {keyword!r} only with calibrate=."
    close = difflib.get_close_matches(keyword, own, 1)
    return f"{name}() takes no {keyword!r}." + (f" Did you mean {close[0]!r}?" if close else "")


def _warn_of_unused(use: RecordUse | None) -> None:
    if use and (use.outdated or use.too_new or not use.used):
        warnings.warn(wording.record_use(use.model_dump()), stacklevel=3)


def _calibrated(
    model: object,
    data: object,
    sizes: dict[str, Any],
    threads: int | None,
    target: Target,
    is_exported: bool,
    /,
    *,
    mean: object = None,
    std: object = None,
    progress: bool = True,
    **choices: Any,
) -> object:
    from bevel.datafiles.pictures import Normalisation
    from bevel.quantization.session import Request, quantize_model

    request = Request(data, Normalisation.of(mean, std), **choices)
    with progress_bar(progress) as bar:
        result, record = quantize_model(model, request, sizes, threads, bar, target, is_exported)
    if record["skipped"]:
        warnings.warn(wording.skipped_files(record), stacklevel=3)
    return result


def quantize(
    model: object,
    data: object,
    *,
    bits: int = 8,
    method: str = "least-error",
    percentile: float = 99.99,
    bias_correction: bool = True,
    keep_float: str | Iterable[str] = (),
    max_error: float | None = None,
    integer_io: bool = False,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    shapes: GivenShapes | None = None,
    typical_shapes: GivenShapes | None = None,
    outputs: Sequence[str] | None = None,
    threads: int | None = None,
    progress: bool = True,
) -> Quantization:
    """Calibrates a float ONNX model, and gives a standard QDQ model with each layer's error.

    `data` is a folder, a file, an array of samples, or an iterable of inputs. `method` chooses the
    ranges: "least-error", "percentile" or "min-max". `keep_float` names nodes or operators. With
    `max_error`, the most sensitive layers get more bits until samples set aside are within it.
    """
    from bevel.datafiles.pictures import Normalisation
    from bevel.quantization.session import Request, quantize_onnx

    model = Selection.of(None, outputs).within(model)
    choices = bits, method, percentile, bias_correction, keep_float, max_error, integer_io
    request = Request(data, Normalisation.of(mean, std), *choices)
    with progress_bar(progress) as bar:
        sizes = {"shapes": shapes, "typical_shapes": typical_shapes}
        result = quantize_onnx(model, request, sizes, threads, bar)
    if result.skipped:
        warnings.warn(wording.skipped_files(result._record()), stacklevel=2)
    return result


def check(
    model: object,
    inputs: Any = None,
    *,
    target: str | None = None,
    shapes: GivenShapes | None = None,
    typical_shapes: GivenShapes | None = None,
    signature: str | None = None,
    outputs: Sequence[str] | None = None,
    threads: int | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    device: Device | str | None = None,
    records: str | os.PathLike[str] | None = None,
    precision: str = "fp32",
    ram: int | str | None = None,
    flash: int | str | None = None,
) -> Comparison:
    """Compares a compiled model with its reference runtime, and finds the first layer that differs.

    Without `inputs`, it makes up valid ones. `tolerance` is a share of an output's largest value.
    With a `device`, the model runs there, and is compiled for it unless a `target` is given.
    """
    from bevel.checking import check_model

    model = Selection.of(signature, outputs).within(model)
    with _connected(device) as place:
        if target is None:
            target = place.target if place else "host"
        options: dict[str, Any] = {
            "target": _budgeted(target, ram, flash),
            "shapes": shapes,
            "typical_shapes": typical_shapes,
        }
        tuned = None if records is None else read_records(as_path(records))
        options |= {"records": tuned, "threads": threads, "precision": precision}
        return check_model(model, lambda _: inputs, options, threads, tolerance, place)


def tune(
    model: object,
    records: str | os.PathLike[str],
    *,
    budget: str | float = "5m",
    device: Device | str | None = None,
    target: str | None = None,
    shapes: GivenShapes | None = None,
    typical_shapes: GivenShapes | None = None,
    signature: str | None = None,
    outputs: Sequence[str] | None = None,
    threads: int | None = None,
    progress: bool = True,
    ram: int | str | None = None,
    flash: int | str | None = None,
    cluster: str | None = None,
) -> Tuning:
    """Searches for faster schedules on a device, and adds them to the file `records`.

    `budget` is seconds, or text such as "5m". A search goes on from what the file already has.
    On a farm it uses all free devices of the key. `cluster` is a Dask scheduler to build on.
    """
    from bevel.tuning.session import tune_model

    model = Selection.of(signature, outputs).within(model)
    with (
        _connected(WITHOUT_STORE if device is None else device) as place,
        progress_bar(progress) as bar,
    ):
        assert place
        options = {"shapes": shapes, "typical_shapes": typical_shapes, "progress": bar}
        chosen = {"target": _budgeted(target or place.target, ram, flash)}
        return tune_model(model, records, budget, place, threads, options | chosen, cluster)


def _budgeted(target: str, ram: object, flash: object) -> str:
    return TargetName.of(with_budgets(resolve(target), ram, flash))


def _connected(device: Device | str | None) -> AbstractContextManager[Device | None]:
    return nullcontext(device) if isinstance(device, Device | None) else connect(device)
