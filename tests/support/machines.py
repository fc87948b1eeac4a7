"""Runs generated code for every instruction set, under guard pages, outside Bevel's runtime."""

import functools
import os
import shutil
import struct
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from bevel import targets
from bevel.compiler import compile_model
from bevel.targets import host
from bevel.toolchain import INCLUDE_FOLDER
from tests.support import assert_close

_FOLDER = tempfile.TemporaryDirectory()


def require(is_present, what):
    """Skips for want of a tool, except in CI, which has to install them all."""
    if not is_present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this needs {what}")


def runnable(name):
    """The target or, if this CPU lacks its instructions, the same kernels in this CPU's."""
    target, here = targets.resolve(name), targets.resolve("host")
    is_emulated = target.architecture == "aarch64" != here.architecture
    is_native = host.cpu().features.issuperset(target.features)
    if is_emulated or is_native:
        return target
    machine = {key: getattr(here, key) for key in ("architecture", "triple", "flags", "features")}
    return replace(target, has_fused_multiply_add=here.has_fused_multiply_add, **machine)


@functools.cache
def _harness(architecture):
    """The command that starts it."""
    is_native = architecture == host.cpu().architecture
    compiler = "gcc" if is_native else f"{architecture}-linux-gnu-gcc"
    emulator = [] if is_native else [f"qemu-{architecture}", "-L", f"/usr/{architecture}-linux-gnu"]
    for tool in compiler, *emulator[:1]:
        require(shutil.which(tool), tool)
    program, source = Path(_FOLDER.name, architecture), Path(__file__).with_name("harness.c")
    subprocess.run([compiler, f"-I{INCLUDE_FOLDER}", source, "-ldl", "-o", program], check=True)
    return [*emulator, program]


def run_guarded(artifact, feed, like, code=None):
    """`like` gives the outputs' shapes. The guards go after each block, and then before it."""
    manifest = artifact._manifest
    sizes = {
        name: size
        for info in manifest.inputs
        for name, size in zip(info.shape, feed[info.name].shape, strict=True)
    }
    dimensions = np.array([sizes[one.name] for one in manifest.dimensions], np.int64)

    def block(array):
        return struct.pack("q", array.nbytes) + array.tobytes()

    job = [block(dimensions), block(artifact._weights), struct.pack("q", len(manifest.inputs))]
    job += [block(feed[info.name]) for info in manifest.inputs]
    job += [struct.pack("q", size) for size in (len(like), *(one.nbytes for one in like.values()))]
    module = Path(_FOLDER.name, "module.so")
    module.write_bytes(code or artifact._code)
    command = [*_harness(manifest.system.architecture), module]
    after, before = (
        subprocess.run([*command, *flag], input=b"".join(job), stdout=subprocess.PIPE, check=True)
        for flag in ([], ["before"])
    )
    assert after.stdout == before.stdout
    results, start = {}, 0
    for name, array in like.items():
        results[name] = np.frombuffer(after.stdout, array.dtype, array.size, start)
        results[name] = results[name].reshape(array.shape)
        start += array.nbytes
    return results


def check_guarded(graph, target, feeds=None, tolerance=1e-5):
    machine = runnable(target)
    _harness(machine.architecture)
    artifact = compile_model(graph.model(), target=machine)
    for feed in feeds or [graph.feed]:
        expected = graph.expected(feed)
        assert_close(run_guarded(artifact, feed, expected), expected, tolerance)


every_target = pytest.mark.parametrize("target", targets.TARGETS)
