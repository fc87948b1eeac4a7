"""Between a module's tensors and the strings, maps and lists that a model declares; see `Form`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from bevel.ir.forms import Form, item_name
from bevel.ir.types import Array


def presented(forms: Mapping[str, Form], tensors: Mapping[str, Array]) -> dict[str, Any]:
    """As ONNX Runtime gives them. A sequence takes the place of its first item."""
    owners = {
        item_name(name, position): name
        for name, form in forms.items()
        for position in range(form.length)
    }
    values: dict[str, Any] = {}
    for name, tensor in tensors.items():
        if name in owners:
            values.setdefault(owners[name], []).append(tensor)
        else:
            values[name] = _labelled(forms[name], tensor) if name in forms else tensor
    for name, form in forms.items():
        if form.kind == "none" or (form.kind == "sequence" and not form.length):
            values[name] = None if form.kind == "none" else []
    return values


def _labelled(form: Form, tensor: Array) -> Any:
    if form.kind == "strings":
        return np.array(form.labels, object)[tensor.ravel()].reshape(tensor.shape)
    return [dict(zip(form.labels, row, strict=True)) for row in tensor.tolist()]
