"""A release's tuning records, however the compiler has come to print their layers."""

import json

import pytest

import bevel
from bevel.artifact.tuning_records import VERSION, read_records
from bevel.compiler.backends.common.workloads import name_of
from bevel.compiler.ir import printer
from bevel.compiler.ir.expression import Expression
from bevel.compiler.lowering.recorded import RecordedChoices
from bevel.tuning import search, trials
from tests.releases.models import network
from tests.support import assert_close


@pytest.fixture(autouse=True, params=["as it is", "changed"])
def printing(request, monkeypatch):
    if request.param == "changed":
        show = printer.show
        monkeypatch.setattr(Expression, "show", lambda one: show(one).replace(" * ", "*"))


def chosen_in(path, start=0):
    """In running order."""
    entries = read_records(path).entries[start:]
    return [name_of(one.schedule) for one in entries if one.outcome == "chosen"]


def test_each_chosen_schedule_goes_to_its_own_kernel(stored, monkeypatch):
    """The first convolution has two: it changes the input's layout first."""
    g, records, built = network(), stored / "records.jsonl", []
    choose = RecordedChoices.__call__
    monkeypatch.setattr(
        RecordedChoices, "__call__", lambda *given: built.append(choose(*given)) or built[-1]
    )
    artifact = bevel.compile(g.model(), records=records, threads=1)
    assert [offer.name for offer in built] == chosen_in(records)
    assert artifact.manifest.records.used == len(built)
    assert_close(bevel.load(artifact).run(g.feed), g.expected())


def test_a_record_of_a_node_that_is_not_there_is_passed_over(stored):
    records = stored / "records.jsonl"
    last = json.loads(records.read_text("utf-8").splitlines()[-1])
    records.write_text(json.dumps(last | {"workload": "0", "about": "MatMul other"}))
    with pytest.warns(UserWarning, match="Used 0 .* 1 for layers or shapes"):
        bevel.compile(network().model(), records=records)


def test_a_search_that_goes_on_keeps_the_gains(stored, monkeypatch):
    records = stored / "records.jsonl"
    before, lines = chosen_in(records), len(read_records(records).entries)
    monkeypatch.setattr(search, "_SMALLEST_SHARE", 0)
    monkeypatch.setattr(
        trials.Trials, "race", lambda _, build, choices, *rest: (dict.fromkeys(choices, 0.5), [0.5])
    )
    bevel.tune(network().model(), records, budget=0.001, threads=1, progress=False)
    after = chosen_in(records, lines)  # The last two layers now share a key.
    assert after[:-1] == before[:-2] and after[-1] in before[-2:]
    assert {one.version for one in read_records(records).entries[lines:]} == {VERSION}
