"""What cannot work is refused before anything is sent, and a refusal costs no connection."""

import numpy as np
import psutil
import pytest

import bevel
from bevel import targets
from bevel.toolchain import Unit, build, build_library
from tests.support import Graph, assert_close
from tests.support.modules import acting, with_code
from tests.support.needs import require_linux
from tests.support.processes import agent_of

MB = 10**6
PLAIN = "int f(void) { return 1; }"


def assert_refused(artifact, device, kind, message):
    before, agent = device.bytes_sent, agent_of(device)
    with pytest.raises(kind, match=message):
        bevel.load(artifact, device=device)
    assert device.bytes_sent - before < len(artifact.code) + artifact.weights.size
    assert agent_of(device) == agent


@pytest.mark.parametrize("url", ["qemu:aarch64-linux"], indirect=True)
@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("x86-64-v2", "for x86-64-v2, and qemu://aarch64-linux is aarch64 Linux.*aarch64-linux"),
        ("android-arm64", "for android-arm64, and .* is aarch64 Linux"),
        ("aarch64-linux+dotprod", "CPU lacks: asimddp"),
    ],
)
def test_another_system_or_cpu(device, network, target, message):
    assert_refused(
        bevel.compile(network.model(), target=target), device, bevel.ArtifactError, message
    )


def limit_address_space(device, room):
    require_linux("a limit on another process")
    _, worker = agent_of(device)
    process = psutil.Process(worker)
    limit = process.memory_info().vms + room
    process.rlimit(psutil.RLIMIT_AS, (limit, limit))


def test_too_little_memory(local):
    limit_address_space(local, 30 * MB)
    heavy, wide = Graph(), Graph()
    heavy.output(heavy.MatMul(heavy.input((1, 4000)), heavy.normal(4000, 2496)))
    message = r"needs 40\.0 MB, but (29|30)\.\d MB is left under the agent's address space limit"
    assert_refused(bevel.compile(heavy.model()), local, bevel.OutOfMemoryError, message)
    wide.output(wide.Neg(wide.input((2,), ["n"])))
    model = bevel.load(bevel.compile(wide.model()), device=local, threads=1)
    with pytest.raises(bevel.OutOfMemoryError, match=r"on local, running .* needs 40\.0 MB, but"):
        model.run(np.zeros(5 * MB, np.float32))
    assert_close(model.run(wide.feed), wide.expected())


def test_memory_that_the_agent_itself_is_refused(local):
    g = Graph()
    model = bevel.load(bevel.compile(g.output(g.Neg(g.input((2,), ["n"]))).model()), device=local)
    limit_address_space(local, 2 * MB)
    with pytest.raises(bevel.OutOfMemoryError, match=r"agent on local could not get 8\.0 MB"):
        model.run(np.zeros(MB, np.float32))
    assert_close(model.run(g.feed), g.expected())


def test_memory_kept_from_a_large_run_makes_way(local):
    """The second run's tensors are too small to reuse it, and the agent can get no more."""
    g = Graph()
    ones = g.Expand(np.ones(1, np.float32), g.input(np.int64([1])))
    artifact = bevel.compile(g.output(g.ReduceMax(g.CumSum(ones, 0))).model())
    model = bevel.load(artifact, device=local, threads=1)
    model.run(np.int64([10 * MB]))
    limit_address_space(local, 2 * MB)
    (largest,) = model.run(np.int64([2 * MB])).values()
    assert largest == 2 * MB


def test_code_that_is_no_module_is_refused_by_the_agent(local):
    agent, sound, here = agent_of(local), acting(), targets.resolve("host")
    importing = """#pragma GCC visibility push(default)
        int absent(void);
        int bevel_plan(void) { return absent(); }
        int bevel_run(void) { return 0; }"""
    for code in [
        b"no library" * 99,
        build_library([Unit("plain", PLAIN)], here),
        build.link([Unit("importing", importing)], here, ("-shared",)),
    ]:
        with pytest.raises(bevel.DeviceError, match=r"local cannot load.*not a module.*Compile"):
            bevel.load(with_code(sound, code), device=local)
    assert agent_of(local) == agent


def test_a_wrong_input_does_not_count_the_agent_s_memory_twice(local):
    g = Graph()
    g.output(g.Gather(g.input((2,), ["n"], "table"), g.input(np.int64([0]), name="at")))
    model = bevel.load(bevel.compile(g.model()), device=local, threads=1)
    limit_address_space(local, 60 * MB)
    table = np.ones(10 * MB, np.float32)
    with pytest.raises(bevel.InputError):
        model.run({"table": table, "at": [10 * MB]})
    assert next(iter(model.run({"table": table, "at": [5]}).values())).tolist() == [1]
