"""Kernels with Windows's calling convention, under guard pages."""

import io
import struct
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from bevel import targets
from bevel.targets import host
from tests.kernels import test_sweeps as sweeps
from tests.support import Graph, compile_for
from tests.support.layers import build_program, output_of
from tests.support.machines import check_guarded


@pytest.fixture(params=["windows-x86-64", "windows-x86-64+avx2", "windows-x86-64+avx512+vnni"])
def target(request):
    if not host.cpu().features.issuperset(targets.resolve(request.param).isa.features):
        pytest.skip(f"this needs a CPU that runs {request.param}")
    return request.param


def test_kernels_of_each_kind(target):
    graph = sweeps.matrix_products(sweeps.small_network(Graph()))
    check_guarded(sweeps.integers(sweeps.rows(graph, (5, 67))), target)


def test_every_type(target):
    sweeps.test_every_type(target)


def test_open_sizes(target):
    sweeps.test_open_images(target)


def probed_frames(code):
    """Their sizes, from each `mov eax, SIZE` that a call of the probe follows."""
    module = ELFFile(io.BytesIO(code))
    (probe,) = module.get_section_by_name(".symtab").get_symbol_by_name("___chkstk_ms")
    section = module.get_section_by_name(".text")
    text, start = section.data(), section["sh_addr"]
    pairs = ((at, struct.unpack_from("<BiBi", text, at)) for at in range(len(text) - 9))
    return [
        size
        for at, (move, size, call, distance) in pairs
        if (move, call, start + at + 10 + distance) == (0xB8, 0xE8, probe["st_value"])
    ]


def test_a_frame_of_several_pages():
    """A long epilogue has one if it is not optimized, as in a user's debug build of an export."""
    target = targets.resolve("windows-x86-64").with_system(flags=("-O0",))
    graph = sweeps.small_network(Graph())
    graph.output(graph.Erf(graph.MatMul(graph.input((12, 9)), graph.normal(9, 32))))
    assert max(probed_frames(compile_for(graph.model(), target).code)) > 2 * 4096
    check_guarded(graph, target)


@pytest.mark.parametrize("name", ["x86-64-v2", "aarch64-linux"])
def test_the_probe_touches_the_pages_of_a_frame(name, tmp_path):
    assert output_of(build_program(Path(__file__).with_name("probe.c"), name, tmp_path)) == b""
