"""Limits, read from a mock of /proc and /sys."""

from types import SimpleNamespace

import pytest

import bevel
from bevel.artifact.memory import allocate, empty
from bevel.support.machine import Headroom, require_memory, thread_count
from bevel.support.resources import FreeMemory
from bevel.support.system import system
from bevel.targets import host
from tests.support import Graph
from tests.support.needs import require_linux
from tests.support.processes import resident_bytes

MB = 10**6
VERSION_2 = {
    "proc/self/cgroup": "0::/pod/job\n",
    "sys/fs/cgroup/pod/job/memory.max": "max\n",
    "sys/fs/cgroup/pod/job/cpu.max": "max 100000\n",
    "sys/fs/cgroup/pod/memory.max": f"{500 * MB}\n",
    "sys/fs/cgroup/pod/memory.current": f"{450 * MB}\n",
    "sys/fs/cgroup/pod/memory.stat": f"anon 1\nactive_file {20 * MB}\ninactive_file {30 * MB}\n",
    "sys/fs/cgroup/pod/cpu.max": "50000 100000\n",
}
# In a container, the group's own folder is what is mounted.
VERSION_1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{500 * MB}\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{450 * MB}\n",
    "sys/fs/cgroup/memory/memory.stat": f"total_inactive_file {50 * MB}\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "100000\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
}


@pytest.fixture(params=[VERSION_2, VERSION_1])
def confine(request, tmp_path, monkeypatch):
    """Leaves 100 MB and one core, once it is called."""
    require_linux("cgroups")
    files = request.param | {"proc/meminfo": "MemAvailable:   8000000 kB\n"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    host.cpu()
    monkeypatch.setattr("bevel.artifact.memory._for_outputs", Headroom())
    return lambda: monkeypatch.setattr("bevel.support.system.linux._ROOT", tmp_path)


def test_the_tightest_limit_counts_and_cached_files_do_not(confine):
    confine()
    require_memory(99 * MB, "this")
    with pytest.raises(bevel.OutOfMemoryError, match=r"101\.0 MB, but 100\.0 MB is left.*cgroup"):
        require_memory(101 * MB, "this")
    assert thread_count(None) == 1


def test_outputs_that_pass_the_limit_are_refused(confine):
    g = Graph()
    model = g.output(g.Expand(g.input((1,)), [50 * MB])).load()
    confine()
    with pytest.raises(bevel.OutOfMemoryError, match=r"200\.0 MB.*cgroup"):
        model.run(g.feed)


@pytest.mark.parametrize(("size", "seconds", "looks"), [(20, 0, 2), (200, 0, 6), (20, 0.2, 6)])
def test_a_look_at_the_limits_serves_only_a_few_blocks_for_a_moment(
    monkeypatch, size, seconds, looks
):
    seen, clock, headroom = [], SimpleNamespace(), Headroom()
    monkeypatch.setattr("bevel.support.machine.time", clock)
    monkeypatch.setattr(system, "free_memory", lambda: seen.append(1) or FreeMemory(500 * MB, ""))
    for number in range(6):
        clock.monotonic = lambda: number * seconds  # noqa: B023
        headroom.require(size * MB, "this")
    assert len(seen) == looks


def test_what_is_granted_counts_against_the_next_request_at_once():
    before = resident_bytes()
    blocks = [allocate(100 * MB, "this"), empty((100 * MB,), "uint8", "that")]
    assert resident_bytes() - before > 0.9 * sum(block.size for block in blocks)


def test_an_unknown_target_lists_the_known_ones():
    with pytest.raises(bevel.UnsupportedError, match=r"'avx2'.*x86-64-v3"):
        bevel.compile(b"", target="avx2")
