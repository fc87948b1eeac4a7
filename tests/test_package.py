"""The package as users get it."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx

from bevel.compiler.frontends.onnx.call import CONVERTERS
from tests.support import Graph, assert_close

ROOT = Path(__file__).parents[1]


def test_a_built_wheel_runs_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    g = Graph()
    g.output(g.MatMul(g.input((2, 5)), g.normal(5, 9))).save(tmp_path / "model.onnx")
    np.savez(tmp_path / "in.npz", **g.feed)
    script = "import bevel.cli; assert 'site' in bevel.__file__.split('/'); bevel.cli.main()"
    command = [sys.executable, "-c", script, "run", "model.onnx", "-i", "in.npz", "-o", "out.npz"]
    environment = os.environ | {"PYTHONPATH": "site", "BEVEL_CACHE": "cache"}
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    assert_close(dict(np.load(tmp_path / "out.npz")), g.expected())


def test_onnx_runtime_is_imported_in_one_place():
    importing = re.compile(r"""^\s*(import|from) onnxruntime\b|import_module\(.onnxruntime""", re.M)
    sources = (ROOT / "src").rglob("*.py")
    assert [path.name for path in sources if importing.search(path.read_text())] == ["telemetry.py"]


def test_its_telemetry_is_off_by_then(tmp_path):
    """The stand-in ends the command at the import, so nothing could be sent."""
    stand_in = "import os; print(os.environ['ORT_DISABLE_TELEMETRY'], flush=True); os._exit(0)"
    (tmp_path / "onnxruntime.py").write_text(stand_in)
    g = Graph()
    g.output(g.Neg(g.input((2,)))).save(tmp_path / "model.onnx")
    command = [sys.executable, "-m", "bevel", "offload", "model.onnx", "-o", "folder"]
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "0", "PYTHONSAFEPATH": ""}
    assert subprocess.check_output(command, cwd=tmp_path, env=environment) == b"1\n"


def test_the_manual_lists_exactly_the_operators_that_there_are():
    paragraphs = (ROOT / "docs/operators.md").read_text().split("\n\n")
    standard, ml, contributed = (set(re.findall(r"\w+", paragraphs[at])) for at in (2, 6, 8))
    assert standard == {name for name in CONVERTERS if onnx.defs.has(name)}
    assert ml | contributed == {name.split(".")[-1] for name in CONVERTERS.keys() - standard}
