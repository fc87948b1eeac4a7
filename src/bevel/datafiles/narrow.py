"""Types such as bfloat16 and int4 in NumPy's files, which have no names for them."""

from __future__ import annotations

from typing import Any

import numpy as np

from bevel.artifact import TensorInfo
from bevel.errors import InputError
from bevel.support.types import Array


def _is_nameless(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__module__ == "ml_dtypes"


def widened(array: Array) -> Array:
    """The same values, in a type that a file can hold."""
    if not _is_nameless(array.dtype):
        return array
    return array.astype(np.float32 if "float" in array.dtype.name else np.int8)


def narrowed(array: Array, info: TensorInfo) -> Array:
    """From wider numbers, or from the raw bytes that `numpy.save` writes for such a type."""
    dtype, is_float = np.dtype(info.type), "float" in info.type
    if not _is_nameless(dtype) or _is_nameless(array.dtype):
        return array
    if array.dtype == np.dtype(f"V{dtype.itemsize}"):
        return array.view(dtype)
    if array.dtype.kind not in ("f" if is_float else "iu"):
        return array  # The model refuses it, as it does for any other type.
    import ml_dtypes  # It can take a second, and most models have no such type.

    describe: Any = ml_dtypes.finfo if is_float else ml_dtypes.iinfo
    reach = describe(dtype)
    with np.errstate(all="ignore"):
        result, given = array.astype(dtype), array.astype(np.float64)
    kept = result.astype(np.float64)
    is_kept = (kept == given) | (np.isnan(kept) & np.isnan(given))
    fits = is_kept | ((given >= float(reach.min)) & (given <= float(reach.max)))
    if not fits.all():
        raise InputError(
            f"the input {info.name!r} holds {array[~fits][0]}, which {info.type} cannot hold."
        )
    return result
