"""What cannot work is refused before anything is sent, and a refusal costs no connection."""

import io
import resource
import struct

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

import bevel
from bevel import targets
from bevel.devices.description import DeviceInfo
from bevel.devices.loader_rules import broken_rules
from bevel.toolchain import Unit, build, build_library
from tests.support import Graph, assert_close
from tests.support.modules import acting, with_code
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
    _, worker = agent_of(device)
    with open(f"/proc/{worker}/statm") as sizes:  # noqa: PTH123
        limit = int(sizes.read().split()[0]) * resource.getpagesize() + room
    resource.prlimit(worker, resource.RLIMIT_AS, (limit, limit))


def test_too_little_memory(local):
    limit_address_space(local, 30 * MB)
    heavy, wide = Graph(), Graph()
    heavy.output(heavy.MatMul(heavy.input((1, 4000)), np.ones((4000, 2496), np.float32)))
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


def test_the_loader_s_own_message_reaches_the_caller(local):
    agent, sound = agent_of(local), acting()
    empty = build_library([Unit("plain", PLAIN)], targets.resolve("host"))
    for artifact, message in [
        (acting("extern int absent; *output = absent;"), "undefined symbol: absent"),
        (with_code(sound, b"no library" * 99), "invalid ELF header"),
        (with_code(sound, empty), "undefined symbol: bevel_plan"),
    ]:
        with pytest.raises(bevel.DeviceError, match=f"loader of local rejected.*{message}"):
            bevel.load(artifact, device=local)
    assert agent_of(local) == agent


def linked(*flags, source=PLAIN, target="android-arm64"):
    return build.link([Unit("plain", source)], targets.resolve(target), ("-shared", *flags))


@pytest.mark.parametrize("url", ["adb:22"], indirect=True)
def test_a_library_without_dt_hash_never_reaches_an_old_phone(device, network):
    artifact = with_code(
        bevel.compile(network.model(), target=device.target), linked("--hash-style=gnu")
    )
    assert_refused(artifact, device, bevel.ArtifactError, "API level 22.*has no DT_HASH")


def phone(level, page=4096, architecture="aarch64"):
    return DeviceInfo("android", "", level, architecture, frozenset(), (), (), 1, {}, page, False)


def without_sections(code):
    return code[:0x28] + bytes(8) + code[0x30:0x3C] + bytes(4) + code[0x40:]


def with_dynamic_section_cut(code):
    elf = ELFFile(io.BytesIO(code))
    place = elf["e_shoff"] + elf.get_section_index(".dynamic") * elf["e_shentsize"] + 32
    return code[:place] + struct.pack("<Q", 16) + code[place + 8 :]


NAMED = ("-soname", "x.so")
IN_CODE = '__asm__(".text\\n.p2align 3\\nhere: .xword here");'
POINTER = '__attribute__((visibility("default"))) void *self = &self; static int x; void *p = &x;'


@pytest.mark.parametrize(
    ("make", "fine", "refused", "message"),
    [
        (lambda: linked(*NAMED, "--hash-style=gnu"), phone(23), phone(22), "DT_HASH"),
        (linked, phone(22), phone(23), "SONAME"),
        (lambda: linked(*NAMED, "-z", "notext", source=IN_CODE), phone(22), phone(23), "text rel"),
        (lambda: without_sections(linked(*NAMED)), phone(23), phone(24), "section headers"),
        (lambda: linked(*NAMED, "-N"), phone(25), phone(26), "writable and executable"),
        (lambda: with_dynamic_section_cut(linked(*NAMED)), phone(25), phone(26), "PT_DYNAMIC"),
        (
            lambda: linked(*NAMED, "--pack-dyn-relocs=relr", source=POINTER),
            *(phone(30), phone(29), "RELR"),
        ),
        (
            lambda: linked(*NAMED, "-z", "max-page-size=4096", "-z", "common-page-size=4096"),
            *(phone(35), phone(35, 16384), "16 KiB"),
        ),
        (lambda: linked(*NAMED), phone(30), phone(30, architecture="armv7"), "64-bit EM_AARCH64"),
    ],
)
def test_each_rule_of_the_loader_holds_from_its_level(make, fine, refused, message):
    assert broken_rules(make(), fine) == []
    (broken,) = broken_rules(make(), refused)
    assert message in broken


@pytest.mark.parametrize("target", ["android-arm64", "android-armv7", "android-x86-64"])
def test_bevel_s_own_libraries_break_no_rule(target, network):
    code = bevel.compile(network.model(), target=target).code
    for level in 21, 23, 24, 26, 36:
        assert broken_rules(code, phone(level, 16384, targets.resolve(target).architecture)) == []
    assert "not a valid ELF" in broken_rules(code[:200], phone(30))[0]


def test_a_wrong_input_does_not_count_the_agent_s_memory_twice(local):
    g = Graph()
    g.output(g.Gather(g.input((2,), ["n"], "table"), g.input(np.int64([0]), name="at")))
    model = bevel.load(bevel.compile(g.model()), device=local, threads=1)
    limit_address_space(local, 60 * MB)
    table = np.ones(10 * MB, np.float32)
    with pytest.raises(bevel.InputError):
        model.run({"table": table, "at": [10 * MB]})
    assert next(iter(model.run({"table": table, "at": [5]}).values())).tolist() == [1]
