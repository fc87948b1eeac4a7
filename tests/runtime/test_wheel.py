"""The small wheel, as users get it: installed by pip, where there is nothing but NumPy."""

import json
import pickle
import re
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest
from packaging.tags import sys_tags
from packaging.utils import parse_wheel_filename

import bevel
from bevel.exporting.runtime import write_runtime
from tests.support import Graph, assert_close
from tests.support.forkserver import run_bevel
from tests.support.needs import can_link

_SCRIPT = """
import importlib.util, pickle, sys
import bevel_runtime

assert not any(map(importlib.util.find_spec, ["bevel", "ziglang", "onnx", "pydantic", "psutil"]))
path, feed, pairs = pickle.load(sys.stdin.buffer)
try:
    with bevel_runtime.load(path) as model:
        model.bind(pairs)
        result = [model.run(feed) for _ in range(2)], [vars(one) for one in model.inputs]
        if model.cache_length:
            model.reserve(100)
            model.truncate(1)
            result[0].append(model.run(feed))
except bevel_runtime.BevelError as error:
    result = type(error).__name__, str(error)
sys.stdout.buffer.write(pickle.dumps(result))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel") / "Zoë's runtime"
    result = run_bevel("runtime", "-o", folder, "--json")
    assert set(json.loads(result.stdout)["files"]) < {one.name for one in folder.iterdir()}
    return folder


@pytest.fixture(scope="module")
def in_clean_python(folder):
    """NumPy is lent through a folder that has only it, since tests may have no network."""
    (builder := venv.EnvBuilder()).create(place := folder.parent / "venv")
    python, lent = builder.ensure_directories(place).env_exe, folder.parent / "lent"
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--no-index", "--no-deps"]
    subprocess.run([*pip, "--quiet", *folder.glob("*.whl")], check=True, stdin=subprocess.DEVNULL)
    lent.mkdir()
    for one in Path(np.__file__).parents[1].glob("numpy*"):
        lend(one, lent / one.name)

    def run(path, feed, pairs=()):
        given = pickle.dumps((path, feed, dict(pairs)))
        script = f"import sys; sys.path.append(sys.argv[1]){_SCRIPT}"
        return pickle.loads(
            subprocess.check_output([python, "-I", "-c", script, lent], input=given)
        )

    return run


def lend(source, destination):
    if can_link():
        destination.symlink_to(source)
    else:
        shutil.copytree(source, destination, ignore=shutil.ignore_patterns("tests"))


def test_it_is_small_and_needs_only_numpy(folder):
    (wheel,) = folder.glob("*.whl")
    assert wheel.stat().st_size < 1_000_000
    assert parse_wheel_filename(wheel.name)[3] & set(sys_tags())
    with zipfile.ZipFile(wheel) as archive:
        (metadata,) = (archive.read(one) for one in archive.namelist() if "METADATA" in one)
    assert re.findall(rb"Requires-Dist: (\w+)", metadata) == [b"numpy"]


def test_it_runs_mapped_weights_at_any_size_with_an_output_from_data(in_clean_python, tmp_path):
    g = Graph()
    scores = g.MatMul(g.input((3, 600), ["rows", 600]), g.normal(600, 600))
    g.output(scores, g.NonZero(g.Greater(g.input((300, 400)), 0.0)))
    bevel.compile(g.model()).save(path := tmp_path / "größe model.bevel")
    (first, second), inputs = in_clean_python(path, g.feed)
    assert_close(first, g.expected())
    assert_close(second, g.expected())
    assert inputs == [vars(one) for one in bevel.load(path).inputs]


def test_it_binds_and_names_the_cause_of_each_failure(in_clean_python, tmp_path):
    g = Graph()
    past, new = g.input((0,), ["past"], "past"), g.input((2,), name="new")
    g.output(present := g.Concat(past, new, axis=0), doubled := g.Add(present, present))
    bevel.compile(g.model()).save(path := tmp_path / "model.bevel")
    runs, _ = in_clean_python(path, {"new": [1.0, 2.0]}, {present: "past"})
    assert [run[doubled].tolist() for run in runs] == [[2, 4], [2, 4, 2, 4], [2, 2, 4]]
    kind, text = in_clean_python(path, {"neww": [1.0, 2.0]})
    assert kind == "InputError" and "Did you mean 'new'?" in text
    path.write_bytes(path.read_bytes()[:-1])
    kind, text = in_clean_python(path, {})
    assert kind == "ArtifactError" and "model.bevel' is damaged" in text


@pytest.mark.parametrize(
    ("target", "tag", "library"),
    [
        ("armv7-linux", "linux_armv7l", "libbevel.so"),
        ("windows-x86-64", "win_amd64", "bevel.dll"),
        ("macos-arm64", "macosx_11_0_arm64", "libbevel.dylib"),
    ],
)
def test_it_is_written_for_another_system(tmp_path, target, tag, library):
    names = write_runtime(tmp_path, bevel.targets.resolve(target))
    assert {"bevel.h", library} <= set(names)
    assert tag in {one.platform for one in parse_wheel_filename(names[-1])[3]}
    with zipfile.ZipFile(tmp_path / names[-1]) as archive:
        native = archive.read(f"bevel_runtime/_native{Path(library).suffix}")
    assert native[:2] == (tmp_path / library).read_bytes()[:2] and len(native) < 1_000_000


@pytest.mark.parametrize("target", ["ios-arm64", "cortex-m4"])
def test_a_system_that_loads_no_code_is_sent_to_export(tmp_path, target):
    with pytest.raises(bevel.UnsupportedError, match="bevel export"):
        write_runtime(tmp_path / "runtime", bevel.targets.resolve(target))
    assert not list(tmp_path.iterdir())


def test_it_is_written_beside_a_project_s_files_but_not_over_them(tmp_path):
    for name in "CMakeLists.txt", "bevel.c", "bevel.h":
        (tmp_path / name).write_bytes(b"mine")
    with pytest.raises(bevel.InputError, match=r"bevel\.h', which is not Bevel's"):
        write_runtime(tmp_path, bevel.targets.resolve("host"))
    (tmp_path / "bevel.h").unlink()
    assert "bevel.h" in write_runtime(tmp_path, bevel.targets.resolve("host"))
    assert (tmp_path / "CMakeLists.txt").read_bytes() == b"mine"
