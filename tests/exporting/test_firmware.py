"""Exports for microcontrollers, built by other compilers than Bevel's and run under QEMU."""

import numpy as np
import pytest

import bevel
from tests.exporting.builds import (
    ARM_COMPILERS,
    CORES,
    HERE,
    STRICT,
    arrays_in,
    attempt,
    build_firmware,
    cmake,
    layers,
    one_run,
    run,
    run_firmware,
    running_total,
    symbols,
    write_main,
)
from tests.support import Graph, assert_close, floats
from tests.support.tflite import Flat

M4 = CORES["cortex-m4"][1].split()


def arithmetic():
    """With all that a C compiler would like to call the C library for."""
    g = Graph()
    x = g.input((3, 19))
    wide, product = g.Cast(x, to=11), g.MatMul(x, g.normal(19, 9))
    g.output(g.Sqrt(x), g.Sqrt(wide), g.Softmax(product), g.Floor(x), g.Round(x), g.Less(x, 0.0))
    return g.output(g.ArgMax(x, axis=1), g.Pad(x, np.array([1, 9, 1, 9])), g.Cast(x, to=7))


@pytest.mark.parametrize(
    ("core", "compiler", "level"),
    [
        ("cortex-m0plus", "gcc", "-Os"),
        ("cortex-m4", "gcc", "-O2"),
        ("cortex-m4", "clang", "-Os"),
        ("cortex-m55", "gcc", "-Os"),
        ("cortex-m55", "clang", "-O0"),
    ],
)
def test_two_models_in_one_firmware_without_a_c_library(tmp_path, core, compiler, level):
    f, g = layers("int8"), arithmetic()
    for prefix, model in ("first", f.contents()), ("second", g.model()):
        bevel.export(model, tmp_path / prefix, prefix=prefix, target=core)
        for path in (tmp_path / prefix).glob("*.[ch]"):
            path.rename(tmp_path / path.name)
    body = one_run("first", 1, 2) + one_run("second", 1, len(g.outputs))
    write_main(tmp_path, ["first", "second"], body)
    build_firmware(tmp_path, core, compiler, [level])
    feed = f.feed()
    expected = f.reference()(feed) | g.expected()
    results = run_firmware(tmp_path, core, [*feed.values(), *g.feed.values()])
    assert_close(arrays_in(results, expected), expected)
    for prefix in "first", "second":
        objects = [tmp_path / f"{prefix}.o", tmp_path / f"{prefix}_weights.o"]
        defined = {name for path in objects for name in symbols(path, "--defined-only")}
        assert all(name.startswith(f"{prefix}_") for name in defined)
        assert all(name.startswith("__") for name in symbols(objects[0], "-u") - defined)


def test_square_roots_in_software_are_exact(tmp_path):
    g = Graph()
    for kind, bits in (np.float32, np.uint32), (np.float64, np.uint64):
        about = np.finfo(kind)
        edges = [0.0, -0.0, 1, 2, 4, -1, np.inf, -np.inf, np.nan, about.max, about.tiny]
        noise = g.random.integers(0, np.iinfo(bits).max // 2, 2000, bits)
        tiny = noise >> g.random.integers(0, about.bits, noise.size, bits)
        g.output(g.Sqrt(g.input(np.r_[kind(edges), noise.view(kind), tiny.view(kind)])))
    bevel.export(g.model(), tmp_path, target="cortex-m3")
    write_main(tmp_path, ["model"], one_run("model", 2, 2))
    build_firmware(tmp_path, "cortex-m3", "gcc", ["-O1"])
    results = arrays_in(run_firmware(tmp_path, "cortex-m3", g.feed.values()), g.feed)
    with np.errstate(invalid="ignore"):
        assert_close(results, {name: np.sqrt(x) for name, x in g.feed.items()}, tolerance=0)
    assert all(np.signbit(roots[1]) for roots in results.values())


@pytest.mark.parametrize("compiler", ARM_COMPILERS)
def test_a_product_and_a_sum_round_twice(tmp_path, compiler):
    g = Graph()
    a, b, c = (g.input((50,)) for _ in range(3))
    bevel.export(g.output(g.Add(g.Mul(a, b), c)).model(), tmp_path, target="cortex-m4")
    write_main(tmp_path, ["model"], one_run("model", 3, 1))
    build_firmware(tmp_path, "cortex-m4", compiler, ["-O3"])
    results = run_firmware(tmp_path, "cortex-m4", g.feed.values())
    assert results == (g.feed[a] * g.feed[b] + g.feed[c]).tobytes()


def test_kernels_that_follow_each_other_get_their_arguments(tmp_path):
    """At -Os for this core, gcc 12 would assume that one leaves the register of its input alone."""
    f = Flat("int16", seed=4)
    x, shape = f.input((3000,)), (3000,)
    f.move("RELU6", [x], shape)
    f("LEAKY_RELU", [x], shape, "LeakyRelu", alpha=0.15)
    f("ABS", [x], shape)
    bevel.export(f.contents(), tmp_path, target="cortex-m0plus")
    write_main(tmp_path, ["model"], one_run("model", 1, 3))
    build_firmware(tmp_path, "cortex-m0plus", "gcc", ["-Os"])
    feed = f.feed()
    expected = f.reference()(feed)
    results = run_firmware(tmp_path, "cortex-m0plus", feed.values())
    assert_close(arrays_in(results, expected), expected)


def test_state_lasts_until_a_reset(tmp_path):
    bevel.export(running_total().contents(), tmp_path, target="cortex-m4")
    once = one_run("model", 1, 1)
    write_main(tmp_path, ["model"], f"{once}{once}model_reset();{once}")
    build_firmware(tmp_path, "cortex-m4", "gcc", ["-O2"])
    x = floats(1, 2, 3)
    assert run_firmware(tmp_path, "cortex-m4", [x] * 3) == np.r_[x, 2 * x, x].tobytes()


def test_a_failed_check_and_the_callers_arena(tmp_path):
    g = Graph()
    g.output(g.Gather(floats(5, 6, 7), g.input(np.array([0], np.int32)), name="*/ look??/\n"))
    bevel.export(g.model(), tmp_path, target="cortex-m4")
    body = """
        static _Alignas(MODEL_ARENA_ALIGNMENT) char arena[MODEL_ARENA_BYTES];
        int64_t values[4];
        if (model_run_in(arena + 1) != MODEL_BAD_ARGUMENT) return 1;
        *model_input_0() = 17;
        if (model_run() != MODEL_CHECK_FAILED) return 2;
        const char *reason = model_failure(values);
        take(arena + MODEL_INPUT_0_OFFSET, 4);
        if (model_run_in(arena) != MODEL_OK || model_failure(0)) return 3;
        give(arena + MODEL_OUTPUT_0_OFFSET, 4);
        give(values, 8);
        while (*reason) give(reason++, 1);
    """
    write_main(tmp_path, ["model"], body)
    build_firmware(tmp_path, "cortex-m4", "gcc", ["-O2"])
    results = run_firmware(tmp_path, "cortex-m4", [np.int32([2])])
    assert results[:12] == floats(7).tobytes() + np.int64(17).tobytes()
    assert results[12:].decode().startswith("the Gather node '*/ look??/\\n': ")


def test_a_cmake_project_places_the_weights_and_the_arena(tmp_path):
    f = layers("float32")
    bevel.export(f.contents(), tmp_path / "net", prefix="net", target="cortex-m4")
    write_main(tmp_path, ["net"], one_run("net", 1, 2))
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.16)
        set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
        project(firmware C)
        set(NET_WEIGHTS_SECTION .far_weights)
        set(NET_ARENA_SECTION .far_arena)
        add_subdirectory(net)
        add_executable(firmware main.c "{HERE / "start.c"}")
        target_link_libraries(firmware PRIVATE net gcc -nostdlib "-T{HERE / "board.ld"}")
    """)
    flags = [*M4, "-ffreestanding", "-Ofast", "-flto", "-std=c99"]
    build = cmake(
        tmp_path, tmp_path / "build", "arm-none-eabi-gcc", flags, "-DCMAKE_SYSTEM_NAME=Generic"
    )
    feed = f.feed()
    expected = f.reference()(feed)
    assert_close(arrays_in(run_firmware(build, "cortex-m4", feed.values()), expected), expected)
    places = {line.split()[-1]: line[:2] for line in run("nm", build / "firmware").splitlines()}
    assert places["net_weights"] == places["own_arena"] == "21"


@pytest.mark.parametrize(
    ("target", "compiler"),
    [("cortex-m33", "arm-none-eabi-gcc"), ("riscv32", "gcc"), ("cortex-m0plus", "clang")],
)
def test_the_folder_builds_by_itself(tmp_path, target, compiler):
    """Code that names no instruction builds for a PC too, and its example runs there."""
    bevel.export(layers("int8").contents(), tmp_path, target=target)
    build = cmake(tmp_path, tmp_path / "build", compiler)
    assert "model_run" in symbols(build / "libmodel.a", "--defined-only")
    if "arm" not in compiler:
        example = ["-x", "c++" if compiler == "clang" else "c", tmp_path / "model_example.c"]
        run(compiler, *STRICT, *example, "-L", build, "-lmodel", "-o", build / "example")
        run(build / "example")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-mcpu=cortex-m3"], "is for cortex-m4. Build it with -mcpu=cortex-m4 -mfpu="),
        (["-mcpu=cortex-m4", "-mfloat-abi=soft"], "is for cortex-m4."),
        ([*M4, "-ffast-math"], "Add -fno-fast-math"),
        ([*M4, "-ffinite-math-only"], "Add -fno-fast-math"),
        ([*M4, "-mbig-endian"], "little-endian"),
    ],
)
def test_flags_that_would_break_it_are_refused(tmp_path, flags, message):
    bevel.export(running_total().contents(), tmp_path, target="cortex-m4")
    for compiler in ARM_COMPILERS.values():
        result = attempt(*compiler, *flags, "-ffreestanding", "-fsyntax-only", tmp_path / "model.c")
        assert result.returncode and message in result.stderr


def test_a_fused_name_does_not_swamp_a_refusal():
    g = Graph()
    g.output(g.Relu(g.input((2, 300)), name="block/Relu;" + "block/BiasAdd;" * 9))
    with pytest.raises(bevel.OutOfMemoryError, match=r"node 'block/Relu;\.\.\.', with"):
        bevel.compile(g.model(), target="cortex-m4", ram="1K")


def test_budgets_and_open_dimensions_are_refused_before_anything_is_written(tmp_path):
    g = Graph()
    model = g.output(g.Relu(g.input((2, 300), ["batch", 300]))).model()
    with pytest.raises(bevel.UnsupportedError, match="--shape batch=1"):
        bevel.export(model, tmp_path / "out", target="cortex-m4")
    with pytest.raises(bevel.OutOfMemoryError, match="bytes of RAM"):
        bevel.export(model, tmp_path / "out", target="cortex-m4", shapes={"batch": 2}, ram="1K")
    assert not list(tmp_path.iterdir())
