"""Networks of shuffles, against NumPy."""

import numpy as np
import pytest

from bevel.compiler.backends.common import shuffles
from bevel.compiler.ir.expression import Shuffle, local, walk
from bevel.support.types import FLOAT32, FLOAT64, INT16, UINT8


def moved(network, rows, dtype):
    vectors = [local(f"row{at}", dtype, len(row)) for at, row in enumerate(rows)]
    values, results = dict(zip(vectors, rows.tolist(), strict=True)), network(vectors)
    for node in walk(results):
        if isinstance(node, Shuffle):
            both = [element for operand in node.operands for element in values[operand]]
            values[node] = [None if at is None else both[at] for at in node.positions]
    return [values[one] for one in results]


@pytest.mark.parametrize("dtype", [UINT8, INT16, FLOAT32, FLOAT64])
@pytest.mark.parametrize("width", [2, 4, 8, 16, 32])
def test_interleaving_and_its_inverse(width, dtype):
    for count in {2, 3, 4, 5, 6, 8, width}:
        rows = np.arange(count * width).reshape(count, width)
        woven = rows.T.reshape(count, width)
        assert moved(shuffles.interleaved, rows, dtype) == woven.tolist()
        assert moved(shuffles.deinterleaved, woven, dtype) == rows.tolist()
