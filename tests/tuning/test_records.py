"""The file of tuning records, and what the compiler makes of it."""

import json

import numpy as np
import pytest

import bevel
from bevel import targets
from bevel.artifact.tuning_records import Machine, append_records, read_records
from bevel.compiler.ir import index
from bevel.compiler.ir.expression import Expression
from bevel.compiler.pipeline import Pipeline
from bevel.options import CompileOptions
from bevel.tuning.builds import TrialBuilder
from bevel.tuning.history import History
from tests.support import Graph, assert_close, lowered

# As version 2 writes it. The key is that of the layer below, and must stay so.
LINE = (
    '{"version":2,"workload":"c9c195871186d97f0103f004",'
    '"machine":{"target":"x86-64-v2","cache_bytes":[32768,262144],"threads":2},'
    '"schedule":{"kind":"contraction","rows":3,"vectors":3,"tiles_in_block":3,"slice":null,'
    '"lookahead":0},"outcome":"chosen","relative":0.9,"about":"MatMul dense"}\n'
)


def layer(columns=48):
    g = Graph()
    return g.output(g.MatMul(g.input((30, 20)), g.normal(20, columns), name="dense"))


def compiled(tmp_path, text, graph=None, threads=2):
    """What became of the records, and the schedule that was built."""
    (tmp_path / "records").write_bytes(text.encode() if isinstance(text, str) else text)
    options = {"records": tmp_path / "records", "dump": tmp_path / "dump", "threads": threads}
    artifact = bevel.compile((graph or layer()).model(), target="x86-64-v2", **options)
    (source,) = tmp_path.glob(f"dump/c/{artifact.manifest.kernels[0].function}.c")
    (schedule,) = (line for line in source.read_text("utf-8").splitlines() if "Schedule(" in line)
    return artifact.manifest.records, schedule


def test_a_record_is_used(tmp_path):
    use, schedule = compiled(tmp_path, LINE)
    assert use.used == 1
    assert "rows=3, vectors=3, tiles_in_block=3" in schedule


@pytest.mark.parametrize(
    ("text", "torn"),
    [
        (LINE + LINE[:70], 1),
        (LINE[:70] + LINE, 1),
        (b"\xef\xbb\xbf" + LINE.replace("\n", "\r\n\r\n").encode() * 2, 0),
        (json.dumps(json.loads(LINE), sort_keys=True), 0),
    ],
)
def test_files_that_were_torn_joined_or_edited(tmp_path, text, torn):
    use, _ = compiled(tmp_path, text)
    assert (use.used, use.torn) == (1, torn)


def test_adding_after_a_torn_line_loses_nothing(tmp_path):
    (path := tmp_path / "records").write_text(LINE + LINE[:70])
    append_records(path, read_records(path).entries)
    assert path.read_text("utf-8") == f"{LINE}{LINE[:70]}\n{LINE}"


def test_the_nearest_number_of_threads_and_then_the_fastest_wins(tmp_path):
    other = LINE.replace('"rows":3', '"rows":2')
    text = LINE + other.replace("0.9", "0.8") + LINE.replace('"threads":2', '"threads":8')
    assert "rows=2" in compiled(tmp_path, text, threads=2)[1]
    assert "rows=3" in compiled(tmp_path, text, threads=6)[1]


@pytest.mark.parametrize(
    ("text", "graph", "message"),
    [
        (LINE.replace('"rows":3', '"rows":99'), None, "1 whose schedule Bevel no longer has"),
        (LINE.replace("x86-64-v2", "armv7-linux"), None, "1 for other targets"),
        (LINE.replace('"version":2', '"version":3'), None, "1 from a newer Bevel"),
        (LINE.replace("chosen", "measured"), None, "Used 0 tuning records: no finished search"),
        (LINE, layer(64), "1 for layers or shapes"),
    ],
)
def test_a_record_that_does_not_apply_is_reported_and_passed_over(tmp_path, text, graph, message):
    with pytest.warns(UserWarning, match=message):
        assert "tiles_in_block=3," not in compiled(tmp_path, text, graph)[1]


def test_another_kind_of_file_is_neither_read_nor_added_to(tmp_path):
    path = layer().save(tmp_path / "model.onnx")
    before = path.read_bytes()
    for call in bevel.compile, bevel.tune:
        with pytest.raises(bevel.InputError, match="holds no tuning records"):
            call(path, records=path)
    assert path.read_bytes() == before


def builder_for(g, **options):
    pipeline = Pipeline(CompileOptions.of(**options))
    return TrialBuilder(pipeline, pipeline.optimize(g.model()))


def key_of(size=9, batch=1, dtype="float32", name="conv", finish="Relu", bias=None, **attributes):
    g, target = Graph(prefix=name), targets.resolve("x86-64-v3")
    x = g.input(np.ones((1, 16, size, size), dtype), [batch, 16, size, size])
    weights = g.normal(16, 16 // attributes.get("group", 1), 3, 3).astype(dtype)
    weights = g.input(weights) if attributes.pop("is_fed", False) else weights
    g.output(getattr(g, finish)(g.Conv(x, weights, bias, name=name, **attributes)))
    calls = lowered(g.model(), target).calls
    return next(one.workload.key for one in calls if one.is_last and one.operations.known != 0)


def test_a_key_tells_layers_apart_by_what_decides_their_schedule():
    assert key_of() == key_of(name="other", finish="Abs", bias=np.ones(16, np.float32))
    # All of these have results of one shape.
    others = [
        key_of(size=7, pads=[1] * 4),
        key_of(size=15, strides=[2, 2]),
        key_of(size=11, dilations=[2, 2]),
        key_of(group=2),
        key_of(group=4),
        key_of(batch="batch"),
        key_of(dtype="float64"),
        key_of(is_fed=True),
    ]
    assert len({key_of(), *others}) == 1 + len(others)


def test_a_key_outlasts_a_change_to_the_simplifier(monkeypatch):
    usual = key_of(pads=[1] * 4, group=2)
    monkeypatch.setattr(index, "_drop_fine_part", lambda position, _: (position, 1))
    monkeypatch.setattr(Expression, "show", lambda _: "another spelling")
    assert key_of(pads=[1] * 4, group=2) == usual


def test_layers_that_share_a_key_keep_their_own_arithmetic():
    g = Graph()
    x = g.input((30, 20))
    g.output(g.Relu(g.MatMul(x, g.normal(20, 48))), g.Abs(g.MatMul(x, g.normal(20, 48))))
    builder = builder_for(g)
    ((key, workload),) = builder.workloads.items()
    build = builder.build({key: next(iter(workload.offers.values()))})
    assert_close(bevel.load(build.timed).run(g.feed), g.expected())


def test_schedules_that_only_the_tuner_tries_are_right():
    g = Graph()
    x = g.Conv(g.input((1, 64, 9, 9)), g.normal(35, 64, 3, 3), pads=[1] * 4, strides=[2, 2])
    builder = builder_for(g.output(g.Relu(x)))
    key, workload = list(builder.workloads.items())[-1]
    offers = list(workload.offers.values())
    for offer in offers[:: len(offers) // 12 | 1]:
        assert_close(bevel.load(builder.build({key: offer}).timed).run(g.feed), g.expected())


def test_a_schedule_made_of_two_is_recorded_and_found_again(tmp_path):
    g = Graph()
    g.output(g.MatMul(g.input((128, 512), ["rows", 512]), g.normal(512, 512)))
    builder = builder_for(g, target="x86-64-v3")
    ((key, workload),) = builder.workloads.items()
    offer = next(one for one in workload.offers.values() if one.schedule.kind == "dispatch")
    machine, path = Machine.of(builder.backend.target, 1), tmp_path / "records"
    History(builder, path, machine, []).add("chosen", {key: offer}, {key: 0.9})
    assert History(builder, path, machine, read_records(path).entries).incumbent == {key: offer}
    for threads in 1, 16:
        artifact = bevel.compile(g.model(), target="x86-64-v3", records=path, threads=threads)
        assert artifact.manifest.records.used == 1
