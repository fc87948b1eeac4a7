"""TVM's devices and arrays. An array stays on this side until a run needs it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from bevel.errors import InputError, UnsupportedError
from bevel.support.types import Array

__all__ = ["Device", "NDArray", "array", "cpu", "device", "empty"]


@dataclass(frozen=True)
class Device:
    """The CPU of a session, or of this process."""

    _session: object = None

    def sync(self) -> None:
        """Every call has ended when it returns, so there is nothing to wait for."""

    def __repr__(self) -> str:
        return "remote:cpu(0)" if self._session else "cpu(0)"


def cpu(dev_id: int = 0) -> Device:
    return device("cpu", dev_id)


def device(dev_type: object, dev_id: int = 0) -> Device:
    if str(dev_type).split()[:1] not in (["cpu"], ["llvm"], ["c"], ["1"]) or dev_id:
        raise UnsupportedError(f"Bevel runs on cpu(0) alone, and not on {dev_type}({dev_id}).")
    return Device()


class NDArray:
    def __init__(self, values: Array, device: Device) -> None:
        self._values, self.device = values, device

    @property
    def shape(self) -> tuple[int, ...]:
        return self._values.shape

    @property
    def dtype(self) -> str:
        return self._values.dtype.name

    def numpy(self) -> Array:
        return self._values.copy()

    asnumpy = numpy

    def copyfrom(self, source: Any) -> NDArray:
        values = np.asarray(source)
        if values.shape != self.shape:
            raise InputError(f"cannot copy an array of {values.shape} into one of {self.shape}.")
        self._values[...] = values
        return self

    def copyto(self, target: NDArray | Device) -> NDArray:
        return array(self, target) if isinstance(target, Device) else target.copyfrom(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._values, dtype, copy=copy)

    def __repr__(self) -> str:
        return f"<tvm.nd.NDArray shape={self.shape}, {self.device}>\n{self._values!r}"


def array(arr: Any, device: Device | None = None) -> NDArray:
    return NDArray(np.array(arr), device or cpu())


def empty(shape: Any, dtype: Any = "float32", device: Device | None = None) -> NDArray:
    return NDArray(np.zeros(shape, dtype), device or cpu())
