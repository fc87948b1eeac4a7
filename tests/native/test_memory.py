"""The C runtime refuses memory that Linux would grant and then kill for, and only that."""

import numpy as np
import pytest

import bevel
from tests.native.programs import run
from tests.support import Graph

MB = 2**20
PLENTY = {"proc/meminfo": "MemAvailable: 9000000 kB\nSwapFree: 0 kB\n"}
V1, V2 = "sys/fs/cgroup/memory/box/memory", "sys/fs/cgroup/box/memory"
# Each leaves 60 MB.
SYSTEMS = {
    "swap": {"proc/meminfo": "MemFree: 1 kB\nMemAvailable: 20480 kB\nSwapFree: 40960 kB\n"},
    "cgroup 1": PLENTY
    | {
        "proc/self/cgroup": "5:cpu:/\n4:memory:/box/inner\n",
        f"{V1}.limit_in_bytes": 500 * MB,
        f"{V1}.usage_in_bytes": 490 * MB,
        f"{V1}.stat": f"total_inactive_file {20 * MB}\ntotal_active_file {30 * MB}\n",
    },
    "cgroup 2": PLENTY
    | {
        "proc/self/cgroup": "0::/box/inner\n",
        "sys/fs/cgroup/box/inner/memory.max": "max\n",
        f"{V2}.max": 500 * MB,
        f"{V2}.current": 490 * MB,
        f"{V2}.stat": f"anon 1\ninactive_file {20 * MB}\nactive_file {30 * MB}\n",
    },
}


@pytest.fixture(scope="module")
def artifact():
    """Each token adds 1 MB to the cache, and each row as much to the arena."""
    g = Graph()
    tokens, rows = (g.input((1, 1), [name, 1]) for name in ("tokens", "rows"))
    past = g.input((0, MB // 4), ["past", MB // 4])
    present = g.Concat(past, g.Expand(tokens, [1, MB // 4]), axis=0)
    held = g.CumSum(g.Expand(rows, [1, MB // 4]), np.int64(1))
    return bevel.compile(g.output(present, g.ReduceMax(held)).model())


def outcomes(artifact, folder, files, *runs):
    """For each run of some tokens and rows, the cache's length or else the error."""
    artifact.save(folder / "memory.bevel")
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(str(text), encoding="utf-8")
    sizes = (str(size) for pair in runs for size in pair)
    return run("memory.c", "address,undefined", *sizes, cwd=folder).splitlines()


@pytest.mark.parametrize("system", SYSTEMS)
def test_what_does_not_fit_is_refused_and_the_cache_stays(artifact, tmp_path, system):
    runs = (30, 1), (50, 1), (1, 70), (1, 55)
    prompt, too_long, too_wide, token = outcomes(artifact, tmp_path, SYSTEMS[system], *runs)
    assert (prompt, token) == ("30", "31")
    assert too_long.startswith(f"a context of 80 tokens could not get {50 * MB} bytes more")
    assert "the run" in too_wide


def test_a_small_run_needs_no_margin(artifact, tmp_path):
    assert outcomes(artifact, tmp_path, {"proc/meminfo": "MemAvailable: 9000 kB"}, (2, 2)) == ["2"]


def test_nothing_is_refused_where_the_files_cannot_be_read(artifact, tmp_path):
    assert outcomes(artifact, tmp_path, {}, (30, 30)) == ["30"]
