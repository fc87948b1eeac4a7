"""One search on several devices, and its builds on a cluster."""

import itertools
import sys
import threading
from collections import Counter

import pytest
from distributed import LocalCluster

import bevel
from bevel.artifact.tuning_records import read_records
from bevel.compiler.backends.cpu.gemm.generator import GemmGenerator
from bevel.compiler.backends.cpu.gemm.loops import GemmSchedule
from bevel.tuning import device_pools, trials
from bevel.tuning.cluster import cluster_at
from tests.support import Graph
from tests.support.wine import IS_WINE

OFFERED = [GemmSchedule(rows, columns, 3) for rows in (1, 2, 3, 4) for columns in (1, 2)]


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(GemmGenerator, "all_schedules", lambda _: OFFERED)
    monkeypatch.setattr(device_pools, "_SECONDS_BETWEEN_LEASES", 0.1)
    g = Graph()
    return g.output(g.MatMul(g.input((40, 64)), g.normal(64, 48))).save(tmp_path / "model.onnx")


def before_each_race(monkeypatch, act):
    """`act` gets the race's number and its device. No candidate gains, so there are no finals."""
    race, numbers = trials.Trials.race, itertools.count()

    def watched(self, build, choices, rounds, rival):
        act(next(numbers), self._device)
        return dict.fromkeys(race(self, build, choices, 1, rival)[0], 1.5), [1.5]

    monkeypatch.setattr(trials.Trials, "race", watched)


def assert_each_was_timed_once(path):
    entries = read_records(path).entries
    counts = Counter((one.outcome, str(one.schedule)) for one in entries)
    assert set(counts.values()) == {1} and len(counts) >= len(OFFERED) - 1
    assert {one.outcome for one in entries} == {"measured"}


@pytest.mark.parametrize("victim", ["first", "spare"])
def test_all_free_devices_work_and_one_may_vanish(farm, model, tmp_path, monkeypatch, victim):
    names = [f"{victim}{number}" for number in range(2)]
    workers = {name: farm.serve(victim, "local", flags=["--name", name]) for name in names}
    together = threading.Barrier(2, timeout=120)

    def act(number, device):
        if number < 2:
            together.wait()
            if device._tenancy._ask.is_spare == (victim == "spare"):
                workers[device._tenancy.device_name].kill()
                workers[device._tenancy.device_name].wait()

    before_each_race(monkeypatch, act)
    tuning = bevel.tune(model, tmp_path / "records", device=farm.url(victim), budget="1h")
    assert tuning.devices == 2 and "its worker closed the connection" in tuning.notes[0]
    assert_each_was_timed_once(tmp_path / "records")
    farm.await_count(victim, "free", 1)


def test_a_spare_device_is_given_up_to_a_client_that_waits(farm, model, tmp_path, monkeypatch):
    farm.serve("shared", "local", "local")
    was_served = []

    def act(number, device):
        if not (was_served or device._tenancy._ask.is_spare):
            was_served.append(bevel.connect(farm.url("shared", wait=120)).close())

    before_each_race(monkeypatch, act)
    monkeypatch.setattr("bevel.tuning.search.Search._proposals", endless(was_served))
    tuning = bevel.tune(model, tmp_path / "records", device=farm.url("shared"), budget="1h")
    assert was_served and (tuning.devices, tuning.notes) == (2, ())


def endless(is_enough):
    def proposals(search, _):
        chosen = {key: one.default for key, one in search._workloads.items()}
        return {} if is_enough else chosen

    return proposals


def test_ctrl_c_gives_all_devices_back(farm, model, tmp_path, monkeypatch):
    def act(number, device):
        if number == 1:
            raise KeyboardInterrupt

    farm.serve("stopped", "local", "local")
    before_each_race(monkeypatch, act)
    with pytest.raises(KeyboardInterrupt):
        bevel.tune(model, tmp_path / "records", device=farm.url("stopped"), budget="1h")
    farm.await_count("stopped", "free", 2)


@pytest.mark.skipif(IS_WINE, reason="Dask hangs on Wine's clock, which is finer than Windows's")
def test_candidates_are_built_on_a_cluster(model, tmp_path, monkeypatch):
    def built_here(*_):
        raise AssertionError("a candidate was compiled in this process")

    before_each_race(monkeypatch, lambda *_: None)
    cluster = LocalCluster(
        n_workers=1, host="127.0.0.1", scheduler_port=0, dashboard_address="127.0.0.1:0"
    )
    address = cluster.scheduler_address
    with cluster, bevel.connect() as device:
        monkeypatch.setenv("BEVEL_CACHE", str(tmp_path / "empty"))
        monkeypatch.setattr("bevel.toolchain.build.Compilers", built_here)
        bevel.tune(model, tmp_path / "records", device=device, cluster=address)
    assert_each_was_timed_once(tmp_path / "records")

    monkeypatch.setattr("bevel.tuning.cluster._SECONDS_TO_CONNECT", 0.5)
    with pytest.raises(bevel.CompileError, match="cannot reach the cluster"):
        cluster_at(address).__enter__()
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(bevel.InputError, match=r"pip install '\.\[cluster\]'"):
        cluster_at("anywhere").__enter__()
