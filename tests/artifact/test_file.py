import errno
import json
import math
import struct

import numpy as np
import pytest
import xxhash

import bevel
from bevel.runtime.interface import ModuleContext
from bevel.support import files
from bevel.targets import host
from tests.support import Graph, assert_close


@pytest.fixture
def graph():
    g = Graph()
    return g.output(g.MatMul(g.input((2, 5), ["rows", 5]), g.normal(5, 9)))


@pytest.fixture
def path(graph, tmp_path):
    bevel.compile(graph.model()).save(tmp_path / "model.bevel")
    return tmp_path / "model.bevel"


def test_a_loaded_model_outlives_its_file(graph, path):
    model = bevel.load(path)
    path.write_bytes(b"")
    assert_close(model.run(graph.feed), graph.expected())


def test_any_damage_is_noticed(path):
    whole, generator = path.read_bytes(), np.random.default_rng(0)
    places = [*range(64), *generator.integers(len(whole), size=100), len(whole) - 1]
    flipped = [whole[:at] + bytes([whole[at] ^ 0x41]) + whole[at + 1 :] for at in places]
    for contents in *flipped, *(whole[:at] for at in places), whole + b"\0":
        path.write_bytes(contents)
        with pytest.raises(bevel.ArtifactError, match=r"model\.bevel"):
            bevel.load(path)


def test_version_1_is_laid_out_as_released(path):
    """Stored artifacts depend on all of this, so it may only ever be added to."""
    whole = path.read_bytes()
    magic, version, manifest, code, weights, checksum = struct.unpack_from("<8sI4x4Q", whole)
    assert (magic, version) == (b"\x89BEVEL\r\n", 1)
    assert checksum == xxhash.xxh3_64_intdigest(whole[:40] + whole[48:])
    assert json.loads(whole[48 : 48 + manifest])["interface_version"] == 1
    assert whole[48 + manifest :].startswith(b"\x7fELF")
    assert len(whole) == math.ceil((48 + manifest + code) / 16384) * 16384 + weights
    offsets = {name: getattr(ModuleContext, name).offset for name in ("inputs", "error", "kernel")}
    assert offsets == {"inputs": 56, "error": 128, "kernel": 168}


def test_a_newer_format_asks_for_an_upgrade(path):
    whole = path.read_bytes()
    path.write_bytes(whole[:8] + struct.pack("<I", 2) + whole[12:])
    with pytest.raises(bevel.ArtifactError, match=r"format version 2.*up to version 1.*Upgrade"):
        bevel.load(path)


def test_other_files_are_named_for_what_they_are(graph, tmp_path):
    with pytest.raises(bevel.ArtifactError, match=r"not a Bevel artifact.*bevel compile"):
        bevel.load(graph.save(tmp_path / "model.onnx"))
    with pytest.raises(bevel.ArtifactError, match="No such file"):
        bevel.load(tmp_path / "missing.bevel")


def test_code_for_another_cpu_is_refused_before_it_is_loaded(graph, monkeypatch):
    wide, arm = (
        bevel.compile(graph.model(), target=name) for name in ("x86-64-v4", "aarch64-linux")
    )
    features = frozenset(bevel.targets.TARGETS["x86-64-v3"].isa.features)
    monkeypatch.setattr(host, "cpu", lambda: host.Cpu("x86_64", features, {}))
    with pytest.raises(bevel.ArtifactError, match="this CPU lacks: avx512f, avx512bw"):
        bevel.load(wide)
    with pytest.raises(bevel.ArtifactError, match="for aarch64-linux, and this is x86_64"):
        bevel.load(arm)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path):
    before = path.read_bytes()
    with pytest.raises(OSError, match="full"), files.replacing(path) as stream:
        stream.write(b"half")
        raise OSError(errno.ENOSPC, "full")
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_saving_where_it_cannot_says_why(graph, tmp_path):
    with pytest.raises(bevel.ArtifactError, match=r"cannot write.*No such file"):
        bevel.compile(graph.model()).save(tmp_path / "missing" / "model.bevel")
