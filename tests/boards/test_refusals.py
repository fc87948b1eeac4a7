"""What is refused before anything is flashed."""

import re
import shutil

import pytest

import bevel
from tests.support import Graph, assert_close
from tests.support.boards import EXAMPLE, emulated, float_layers, integer_layers
from tests.support.needs import IS_LINUX


def test_a_model_that_needs_200_kilobytes_on_a_board_with_128(bench):
    g = Graph()
    g.output(g.Add(g.input((50, 1000)), g.normal(1000), name="wide"))
    artifact = bevel.compile(g.model(), target="cortex-m4")
    with bevel.connect(bench.url) as device:
        with pytest.raises(bevel.OutOfMemoryError) as caught:
            bevel.load(artifact, device=device)
        with pytest.raises(bevel.OutOfMemoryError, match=r"there are 129,024 .* 'wide'"):
            bevel.compile(g.model(), target=device.target)
        assert device.bytes_sent == bench.flashes == 0
    words = r"needs 20\d,\d+ bytes of RAM, and there are 1[23]\d,\d+ .* 'wide'.* has 131,072"
    assert re.search(words, str(caught.value))


@pytest.mark.parametrize(
    ("limit", "given", "words"),
    [
        ("ram=2050", {}, "are 2 for it, after the board sets 2,048 aside for the stack and the"),
        ("flash=4K", {}, "are 0 for it, after the board sets 8,192 aside for the agent"),
        ("ram=2050", {"ram": 1}, r"are 1 for it\. The peak"),
    ],
)
def test_a_budget_from_a_board_accounts_for_the_rest_of_it(limit, given, words):
    g = Graph()
    g.output(g.Relu(g.input((4,))))
    with (
        emulated(f"cortex-m4?{limit}") as device,
        pytest.raises(bevel.OutOfMemoryError, match=words),
    ):
        bevel.compile(g.model(), target=device.target, **given)


def test_where_a_float_input_fills_the_ram_the_advice_is_one_that_helps():
    g = Graph()
    g.output(g.MatMul(g.input((1, 256)), g.normal(256, 4)))
    options = {"target": "cortex-m4", "ram": 800, "calibrate": g.normal(4, 256), "progress": False}
    with pytest.raises(bevel.OutOfMemoryError, match=r"floats takes 1,024\. .* --integer-io"):
        bevel.compile(g.model(), **options)
    assert bevel.compile(g.model(), integer_io=True, **options).inputs[0].type != "float32"


@pytest.mark.parametrize("budget", [{"ram": 40}, {"flash": 1000}])
@pytest.mark.parametrize(
    "given", [{}, {"keep_float": "large"}, {"keep_float": "large", "integer_io": True}]
)
def test_advice_never_names_a_flag_that_was_given(given, budget):
    g = Graph()
    first = g.MatMul(g.input((1, 256)), g.normal(256, 4))
    large = g.MatMul(g.MatMul(first, g.normal(4, 64)), g.normal(64, 64), name="large")
    g.output(g.MatMul(large, g.normal(64, 4)))
    options = {"calibrate": g.normal(4, 256), **given, **budget}
    with pytest.raises(bevel.OutOfMemoryError) as caught:
        bevel.compile(g.model(), target="cortex-m4", progress=False, **options)
    suggested = re.findall(r"--([a-z-]+)", str(caught.value))
    assert options.keys().isdisjoint(flag.replace("-", "_") for flag in suggested)


def test_the_limit_is_exact_and_flash_has_one_too():
    graph = integer_layers()
    artifact = bevel.compile(graph.model(), target="cortex-m4")
    with emulated() as device:
        needed = bevel.load(artifact, device=device).benchmark(repeat=1).peak_memory_bytes
    with emulated(f"cortex-m4?ram={needed}") as device:
        assert_close(bevel.load(artifact, device=device).run(graph.feed), graph.expected())
    for limit, memory in (f"ram={needed - 1}", "RAM"), ("flash=2K", "flash"):
        with pytest.raises(bevel.OutOfMemoryError, match=f"bytes of {memory}, and there are"):
            bevel.load(artifact, device=f"qemu://cortex-m4?{limit}")


def test_compiling_for_a_device_fits_it():
    g = Graph()
    wide = g.Relu(g.Conv(g.input((1, 1, 24, 24)), g.normal(16, 1, 3, 3), pads=[1] * 4))
    g.output(g.Conv(wide, g.normal(1, 16, 3, 3), pads=[1] * 4))
    with emulated("cortex-m4?ram=20K") as device:
        with pytest.raises(bevel.OutOfMemoryError, match="Compile the model with --ram"):
            bevel.load(bevel.compile(g.model(), target="cortex-m4"), device=device)
        model = bevel.load(bevel.compile(g.model(), target=device.target), device=device)
        assert_close(model.run(g.feed), g.expected())
        profile = model.profile(repeat=1)
    assert profile.seconds == pytest.approx(profile.whole.median, rel=0.01)


def test_artifacts_for_other_machines():
    model = integer_layers().model()
    with emulated() as device:
        for target in "cortex-m4+soft", "cortex-m7", "riscv32", "x86-64-v2":
            with pytest.raises(bevel.ArtifactError, match=f"{re.escape(target)}, and .* cortex-m4"):
                bevel.load(bevel.compile(model, target=target), device=device)
        artifact = bevel.compile(float_layers().model(), target="cortex-m4+hard")
        bevel.load(artifact, device=device)
        with pytest.raises(bevel.InputError, match="one thread"):
            bevel.load(artifact, device=device, threads=2)
    for place in None, "local":
        with pytest.raises(bevel.ArtifactError, match=r"microcontroller.*qemu://cortex-m4\+hard"):
            bevel.load(artifact, device=place)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("version = 1", "version = 2", "Upgrade Bevel"),
        ("version = 1", "", "version is missing"),
        ("version = 1", "version = ", "is not TOML"),
        ("baud =", "buad =", "there is no key 'buad'"),
        ('"cortex-m4"', '"x86-64-v3"', "target: 'x86-64-v3' is not one of cortex-m0plus"),
        ("16_000_000", '"16 MHz"', "clock_hz: it should be a valid integer"),
        ('"128K"', '"plenty"', "ram.size: it takes bytes"),
        ("start = 0x20000000", "start = 0x08001000", "overlap"),
        ("start = 0x20000000", "start = 0x20000001", "ram.start: it should be a multiple of 8"),
        ("start = 0x20000000, ", "", "each need a start"),
        ('["st-flash", "--reset", "write", "{bin}", "0x08000000"]', '"make flash"', "give a list"),
        ('"port.c"', '"gone.c"', r"port.sources: there is no .*gone\.c"),
        ('[port]\nsources = ["port.c"]', "", "only {object}"),
    ],
)
def test_bad_board_files(tmp_path, old, new, words):
    shutil.copy(EXAMPLE / "port.c", tmp_path)
    (tmp_path / "board.toml").write_text(
        (EXAMPLE / "board.toml").read_text("utf-8").replace(old, new)
    )
    with pytest.raises(bevel.InputError, match=rf"board\.toml.*{words}"):
        bevel.connect(f"serial://{tmp_path}/port?board={tmp_path}/board.toml")


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("serial://{folder}/port", "give a port and a file"),
        ("serial://{folder}/port?board={folder}/gone.toml", "cannot read the board file"),
        ("serial://{folder}/port?board={example}&baud=fast", "baud takes a rate"),
        ("serial://{folder}/port?board={example}", "there is no such port"),
        ("serial://{folder}/file?board={example}", "Check that it is a serial port"),
        ("qemu://cortex-m4?board={example}", "names no emulator"),
        ("qemu://cortex-m7?board={example}", "is for cortex-m4"),
        ("qemu://cortex-m4?ram=1G", "has only 4,194,304 bytes of ram"),
        ("qemu://cortex-m4?flash=lots", "flash takes bytes"),
        ("qemu://cortex-m4?store=1G", "not 'store'"),
        ("qemu://cortex-m3+hard", "has no feature 'hard'"),
    ],
)
def test_bad_urls(tmp_path, url, words):
    (tmp_path / "file").touch()
    with pytest.raises(bevel.BevelError, match=words):
        bevel.connect(url.format(folder=tmp_path, example=EXAMPLE / "board.toml"))


def test_a_missing_emulator_names_its_package(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(
        bevel.DeviceError, match="qemu-system-misc" if IS_LINUX else "(?i)install.*qemu"
    ):
        bevel.connect("qemu://riscv32")
