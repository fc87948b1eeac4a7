"""Running and counting on QEMU's boards."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import bevel
from bevel.devices.boards.files import BUILT_IN_FOLDER
from bevel.support.system import system
from tests.support import Graph, assert_close
from tests.support.boards import (
    by_hand,
    emulated,
    float_layers,
    integer_layers,
    require_qemu,
    words,
)
from tests.support.forkserver import run_bevel
from tests.support.processes import is_running, wait_until

CORES = [*(f"cortex-{core}" for core in ("m0plus", "m3", "m4", "m7", "m33", "m55")), "riscv32"]
# Two instructions in each round.
_ARM_LOOP = '".syntax unified\\n 1: subs %0, #1\\n bne 1b" : "+l"(left) : : "cc"'
_RISCV_LOOP = '"1: addi %0, %0, -1\\n bnez %0, 1b" : "+r"(left)'


def counting(core):
    """It spoils its input, so its count repeats only if that is put back."""
    loop = _RISCV_LOOP if core == "riscv32" else _ARM_LOOP
    return by_hand(core, f"uint32_t left = words[0]; words[0] = 1; __asm__ volatile({loop});")


def load(graph, device):
    return bevel.load(bevel.compile(graph.model(), target=device.target), device=device)


@pytest.mark.parametrize("core", [*CORES, "cortex-m4+soft"])
def test_each_core_runs_a_model_with_a_small_agent(core):
    graph = integer_layers()
    with emulated(core) as device, load(graph, device) as model:
        assert_close(model.run(graph.feed), graph.expected())
        flash, ram = model._session._module.firmware.overhead
    assert flash <= 8192
    assert ram - model.manifest.static.stack_bytes <= 1024


def test_a_wrong_memory_map_is_not_blamed_on_the_emulator(tmp_path):
    shutil.copy(BUILT_IN_FOLDER / "mps.c", tmp_path)
    text = (BUILT_IN_FOLDER / "cortex-m4.toml").read_text("utf-8")
    (tmp_path / "board.toml").write_text(text.replace("0x20000000", "0x70000000"))
    with (
        emulated(f"cortex-m4?board={tmp_path}/board.toml") as device,
        pytest.raises(bevel.DeviceDisconnected, match=r"locked up, .* memory map"),
    ):
        load(integer_layers(), device)


@pytest.mark.parametrize("core", ["cortex-m4+softfp", "cortex-m33", "cortex-m55", "riscv32+hard"])
def test_the_fpu_is_on(core):
    graph = float_layers()
    with emulated(core) as device:
        assert_close(load(graph, device).run(graph.feed), graph.expected())


@pytest.mark.parametrize("core", CORES)
def test_a_known_loop_is_counted_exactly(core):
    with emulated(core) as device:
        model = bevel.load(counting(core), device=device)
        least = model.benchmark(words(1), repeat=1).instructions
        assert 2 < least < 32
        for rounds in 2, 1001, 4_000_003:  # SysTick wraps in the last.
            timing = model.benchmark(words(rounds), repeat=3)
            assert timing.instructions == least + 2 * (rounds - 1)
            assert len(set(timing.samples)) == 1
    assert timing.cycles is None and timing.is_emulated


def test_inputs_are_sent_again_where_no_copy_fits():
    artifact = counting("cortex-m4")
    with emulated() as device:
        roomy = bevel.load(artifact, device=device).benchmark(words(500), repeat=4)
    with emulated(f"cortex-m4?ram={roomy.peak_memory_bytes}") as device:
        tight = bevel.load(artifact, device=device).benchmark(words(500), repeat=4)
        assert device.bytes_sent > 5 * words().nbytes
    assert tight.samples == roomy.samples and roomy.instructions > 1000


def test_models_take_turns_on_one_board():
    graphs = integer_layers(), integer_layers(seed=1)
    with emulated() as device:
        models = [load(graph, device) for graph in graphs]
        for graph, model in [*zip(graphs, models, strict=True)] * 2:
            assert_close(model.run(graph.feed), graph.expected())
    with pytest.raises(bevel.InputError, match="is closed"):
        models[0].run(graphs[0].feed)


def test_a_failed_check_in_the_model_is_the_inputs_fault():
    g = Graph()
    g.output(g.Gather(g.normal(5, 2), g.input(np.array([1], np.int32)), name="lookup"))
    with emulated() as device:
        model = load(g, device)
        with pytest.raises(bevel.InputError, match=r"'lookup'.* 9"):
            model.run(np.array([9], np.int32))
        assert_close(model.run(g.feed), g.expected())


def test_a_profile_of_more_kernels_than_one_run_counts():
    g = Graph()
    x = g.input((2, 8))
    for number in range(30):
        x = g.MatMul(x, g.normal(8, 8), name=f"layer{number}")
    with emulated() as device:
        model = load(g.output(x), device)
        profile, timing = model.profile(repeat=2, counters=True), model.benchmark(repeat=1)
    counts = [row.counters["instructions"] for row in profile.rows]
    assert [row.nodes for row in profile.rows] == [(f"layer{number}",) for number in range(30)]
    assert min(counts) > 2 * 8 * 8 and max(counts) < 1.2 * min(counts)
    assert {row.operations for row in profile.rows} == {2 * 2 * 8 * 8}
    assert profile.whole.instructions == timing.instructions
    assert sum(counts) == pytest.approx(timing.instructions, abs=20 * 30)
    assert profile.notes == ("No cycles, cache_misses: this board counts only instructions.",)
    table = profile.render()
    assert f"{sum(counts):,} instructions" in table and "not cycles on a board" in table
    with bevel.load(bevel.compile(g.model())) as local:
        columns = local.profile(repeat=1).render("csv").splitlines()[0]
    assert profile.render("csv").splitlines()[0] == f"{columns},instructions"
    assert "layer29" in profile.render("html")


def test_the_command_line(tmp_path):
    require_qemu()
    graph = integer_layers()
    path = graph.save(tmp_path / "model.onnx")

    def command(*arguments):
        result = run_bevel(*arguments, "--device", "qemu://cortex-m4?ram=64K")
        assert result.returncode == 0, result.stderr
        return result.stdout

    record = json.loads(command("bench", path, "--json"))
    with emulated() as device:
        assert record["instructions"] == load(graph, device).benchmark(repeat=1).instructions
    assert record["median_ms"] > 0 and "cycles" not in record
    assert "65,536 bytes" in command("devices")


def test_the_emulator_ends_with_a_host_that_is_killed(tmp_path):
    require_qemu()
    bevel.compile(integer_layers().model(), target="cortex-m4").save(tmp_path / "model.bevel")
    script = """if True:
        import bevel, os
        model = bevel.load("model.bevel", device="qemu://cortex-m4")
        print(model.device._connection._pipe.process.pid, flush=True)
        os.kill(os.getpid(), 9)"""
    printed = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    wait_until(lambda: not is_running(int(printed.stdout)), 10)


def test_through_a_socket_where_qemu_would_damage_its_input(monkeypatch, tmp_path):
    monkeypatch.setattr(type(system), "has_binary_qemu_stdio", False)
    graph = integer_layers()
    with emulated() as device, load(graph, device) as model:
        assert "stdio" not in device._connection._pipe.process.args
        assert_close(model.run(graph.feed), graph.expected())
    shutil.copy(BUILT_IN_FOLDER / "mps.c", tmp_path)
    text = (BUILT_IN_FOLDER / "cortex-m4.toml").read_text("utf-8")
    (tmp_path / "board.toml").write_text(text.replace("mps2-an386", "mps9"))
    with (
        emulated(f"cortex-m4?board={tmp_path}/board.toml") as device,
        pytest.raises(bevel.DeviceDisconnected, match=r"(?s)board file's emulator.*machine"),
    ):
        load(graph, device)


def test_the_host_keeps_a_cache_of_a_fixed_length():
    g = Graph()
    new = g.Gather(table := g.normal(5, 4), g.input(np.int32([1]), name="token"))
    window = g.Concat(g.Slice(g.input((3, 4), name="past"), [1], [3]), new, axis=0)
    g.output(window, total := g.ReduceSum(window, [0], keepdims=0))
    with emulated("cortex-m4") as device, load(g, device) as model:
        model.bind({window: "past"})
        model.run(np.int32([2]))
        with pytest.raises(bevel.InputError, match="index 5 is out of range"):
            model.run(np.int32([5]))
        with pytest.raises(bevel.InputError, match="grows in place, and this model has none"):
            model.truncate(0)
        assert_close(model.run(np.int32([4])), {total: table[2] + table[4]})
