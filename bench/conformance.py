"""The onnx package's node tests, through `bevel.backend`.

The tests pin those that are refused: `python -m bench.conformance` writes that list anew.
"""

import collections
import contextlib
import functools
import multiprocessing
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.runner import Runner
from onnx.reference import ReferenceEvaluator

import bevel
from bevel import backend
from bevel.compiler.frontends.models import import_model
from bevel.options import CompileOptions
from tests.support import reference

PASSED, REFUSED, WRONG, CRASHED = "passed", "refused", "differs", "crashed"
DISPUTED = "differs, but agrees with onnx.reference or ONNX Runtime"
PINNED_REFUSALS = Path(__file__).parents[1] / "tests/frontends/refused_cases.txt"


@functools.cache
def cases() -> dict[str, TestCase]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name: case for case in collect_testcases(None)}


def outcome_of(name: str) -> tuple[str, str]:
    """One of those above, and why. The comparison is the onnx package's own."""
    case = cases()[name]
    try:
        prepared = backend.prepare(case.model, threads=1)
        for inputs, outputs in case.data_sets:
            results = prepared.run(inputs)
            if difference := _difference(case, outputs, results):
                others = (_difference(case, one, results) for one in _other_results(case, inputs))
                return WRONG if all(others) else DISPUTED, difference
    except bevel.UnsupportedError as refusal:
        return REFUSED, str(refusal)
    except Exception as error:
        return CRASHED, repr(error)
    return PASSED, ""


class _ImportedError(Exception):
    """Ends a run once the front end has taken its model."""


def _import_only(model: object, shapes: dict[str, tuple[int, ...]]) -> None:
    import_model(model, CompileOptions.of(shapes=shapes))
    raise _ImportedError


def is_refused(name: str) -> bool:
    """Refusals come from the front end, so this generates no code, and takes milliseconds."""
    case = cases()[name]
    with mock.patch("bevel.api.compile", _import_only), contextlib.suppress(_ImportedError):
        try:
            backend.prepare(case.model).run(case.data_sets[0][0])
        except bevel.UnsupportedError:
            return True
    return False


def refused_cases() -> list[str]:
    return sorted(filter(is_refused, cases()))


def _difference(case: TestCase, expected: Sequence[object], results: Sequence[object]) -> str:
    try:
        wanted, actual = _with_items(map(_as_array, expected)), _with_items(results)
        Runner.assert_similar_outputs(wanted, actual, case.rtol, case.atol)
    except AssertionError as difference:
        return str(difference)
    return ""


def _with_items(values: Iterable[object]) -> list[object]:
    """A sequence as its length and its items, since that comparison fails on scalars in one."""
    nested = ([np.array(len(one)), *one] if isinstance(one, list) else [one] for one in values)
    return [item for one in nested for item in one]


def _other_results(case: TestCase, inputs: Sequence[object]) -> Iterator[Sequence[object]]:
    """Some cases hold outputs that their own models do not give."""
    names = (one.name for one in case.model.graph.input)
    feed = dict(zip(names, map(_as_array, inputs), strict=True))
    with contextlib.suppress(Exception):
        yield ReferenceEvaluator(case.model).run(None, feed)
    with contextlib.suppress(Exception):
        yield list(reference(case.model, feed).values())


def _as_array(value: object) -> object:
    """Sequences and empty optionals stay as they are."""
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return value if isinstance(value, list | None) else np.asarray(value)


def outcomes(names: Sequence[str]) -> dict[str, tuple[str, str]]:
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        return dict(zip(names, pool.map(outcome_of, names, chunksize=8), strict=True))


def of_node_tests() -> Iterator[Sequence[object]]:
    yield f"the node tests of onnx {onnx.__version__}", "cases"
    results = outcomes(list(cases()))
    counts = collections.Counter(kind for kind, _ in results.values())
    yield from ((kind, f"{counts[kind]:,}") for kind in (PASSED, REFUSED, DISPUTED, WRONG, CRASHED))
    yield from (
        (f"`{name}`", kind) for name, (kind, _) in results.items() if kind in (WRONG, CRASHED)
    )


if __name__ == "__main__":
    PINNED_REFUSALS.write_text("".join(f"{name}\n" for name in refused_cases()))
