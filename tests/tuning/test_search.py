"""The search, with real builds and checks. Times are made up, so no test depends on speed."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

import bevel
from bevel.artifact.tuning_records import read_records
from bevel.compiler.backends.cpu.gemm.generator import GemmGenerator
from bevel.compiler.backends.cpu.gemm.loops import GemmSchedule
from bevel.compiler.ir import loops
from bevel.compiler.ir.expression import TRUE, constant
from bevel.tuning import search, trials
from tests.support import Graph

REAL = GemmGenerator.all_schedules
OFFERED = [GemmSchedule(rows, 1, 3) for rows in (1, 2, 3, 4)]


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(GemmGenerator, "all_schedules", lambda _: OFFERED)
    g = Graph()
    x = g.Relu(g.MatMul(g.input((40, 64)), g.normal(64, 48), name="first"))
    return g.output(g.MatMul(x, g.normal(48, 64), name="second")).save(tmp_path / "model.onnx")


def pretend(monkeypatch, whole):
    """Tiles of two rows take 0.7 of the default's time, and all others more."""
    race = trials.Trials.race

    def made_up(self, build, choices, rounds, rival):
        race(self, build, choices, 1, rival)
        times = {key: 0.7 if one.schedule.rows == 2 else 1.2 for key, one in choices.items()}
        return times, [whole] * rounds

    monkeypatch.setattr(trials.Trials, "race", made_up)


def outcomes(path):
    return [(one.outcome, one.schedule["rows"]) for one in read_records(path).entries]


def test_the_best_is_chosen_and_a_second_search_repeats_nothing(model, tmp_path, monkeypatch):
    pretend(monkeypatch, whole=0.8)
    result = bevel.tune(model, records := tmp_path / "records", budget="1h")
    assert (result.workloads, result.improved) == (2, 2)
    assert result.tuned_seconds == pytest.approx(0.8 * result.default_seconds)
    first = outcomes(records)
    assert first[-2:] == [("chosen", 2)] * 2
    assert bevel.compile(model, records=records).manifest.records.used == 2
    bevel.tune(model, records, budget="1h")
    assert {rows for _, rows in outcomes(records)[len(first) :]} == {2}


def test_the_precision_reaches_the_compiler(model, tmp_path):
    with pytest.raises(bevel.UnsupportedError, match="x86-64-v2 has no bfloat16 instructions"):
        bevel.tune(model, tmp_path / "records", target="x86-64-v2", precision="bf16")


def test_nothing_is_chosen_unless_the_whole_model_is_faster(model, tmp_path, monkeypatch):
    pretend(monkeypatch, whole=1.01)
    result = bevel.tune(model, records := tmp_path / "records", budget="1h")
    assert (result.improved, result.tuned_seconds) == (0, result.default_seconds)
    assert {outcome for outcome, _ in outcomes(records)} == {"measured"}


def skip_the_last_tile(kernel):
    return replace(kernel, tasks=kernel.tasks - 2)  # The very last task is an empty one.


def write_far_away(kernel):
    store = loops.Store(kernel.buffers[0], constant(2**55), constant(0, kernel.buffers[0].dtype))
    return replace(kernel, body=[store])


def never_end(kernel):
    return replace(kernel, body=[loops.Forever([loops.Branch(~TRUE, [loops.Break()])])])


@pytest.mark.parametrize(
    ("spoil", "outcome"),
    [(skip_the_last_tile, "wrong"), (write_far_away, "crashed"), (never_end, "hung")],
)
def test_a_bad_candidate_is_recorded_and_skipped(model, tmp_path, monkeypatch, spoil, outcome):
    build = GemmGenerator.build

    def spoiled(self, schedule):
        plan = build(self, schedule)
        return replace(plan, kernel=spoil(plan.kernel)) if schedule == OFFERED[1] else plan

    monkeypatch.setattr(GemmGenerator, "build", spoiled)
    monkeypatch.setattr(trials, "_SECONDS_OF_PATIENCE", 2)
    pretend(monkeypatch, whole=0.8)
    result = bevel.tune(model, records := tmp_path / "records", budget="1h")
    assert (getattr(result, outcome), result.improved) == (2, 0)
    assert set(outcomes(records)) == {(outcome, 2), *(("measured", rows) for rows in (1, 3, 4))}


def test_ctrl_c_keeps_what_was_measured(model, tmp_path, monkeypatch):
    check, calls = trials.Trials.check, []

    def interrupted(*given):
        calls.append(check(*given))
        if len(calls) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(trials.Trials, "check", interrupted)
    with pytest.raises(KeyboardInterrupt):
        bevel.tune(model, records := tmp_path / "records", budget="1h")
    assert len(outcomes(records)) == 2 * 2


def once(function):
    calls = []
    return lambda *given: {} if calls else calls.append(1) or function(*given)


def test_another_process_uses_every_record(model, tmp_path, monkeypatch):
    monkeypatch.setattr(GemmGenerator, "all_schedules", REAL)
    real = trials.Trials.race
    monkeypatch.setattr(
        trials.Trials,
        "race",
        lambda self, build, choices, _, rival: (
            dict.fromkeys(real(self, build, choices, 1, rival)[0], 0.5),
            [0.5],
        ),
    )
    monkeypatch.setattr(search.Search, "_proposals", once(search.Search._proposals))
    records = tmp_path / "records"
    assert bevel.tune(model, records, budget="1h").improved == 2
    command = [
        sys.executable,
        "-m",
        "bevel",
        "compile",
        model,
        "-o",
        tmp_path / "out",
        "--records",
        records,
    ]
    assert "Used 2 tuning records.\n" in subprocess.check_output(command, text=True)
    assert json.loads(subprocess.check_output([*command, "--json"]))["records"]["used"] == 2


@pytest.mark.parametrize("budget", ["soon", "5 parsecs", 0, "-1m", None])
def test_a_wrong_budget(model, tmp_path, budget):
    with pytest.raises(bevel.InputError, match="such as 90s, 5m"):
        bevel.tune(model, tmp_path / "records", budget=budget)
