"""Code and weights travel once, and what the device keeps of them is bounded."""

import pytest

import bevel
from tests.support import Graph, assert_close

MB = 10**6


@pytest.fixture(scope="module")
def graphs():
    """Each has a megabyte of weights of its own, and the same code."""
    made = [Graph(seed=seed) for seed in range(3)]
    return [g.output(g.Add(g.input((1,)), g.normal(MB // 4))) for g in made]


def sent_to_load(graph, url):
    with bevel.connect(url) as device:
        artifact, before = bevel.compile(graph.model(), target=device.target), device.bytes_sent
        model = bevel.load(artifact, device=device)
        sent = device.bytes_sent - before
        assert_close(model.run(graph.feed), graph.expected())
    return sent


@pytest.mark.parametrize("url", ["ssh", "adb:23", "qemu:armv7-linux"], indirect=True)
def test_only_what_is_new_is_sent(url, graphs):
    first, again, other = (sent_to_load(graphs[at], url) for at in (0, 0, 1))
    assert again < 1000
    assert MB < other < MB + 2000 < first


def test_what_was_used_longest_ago_leaves_first(graphs, tmp_path):
    url = f"local?folder={tmp_path}&store=2.5MB"
    (tmp_path / "notes.txt").write_bytes(bytes(3 * MB))
    sent = [sent_to_load(graphs[at], url) > MB for at in (0, 1, 0, 2, 0, 1)]
    assert sent == [True, True, False, True, False, True]
    assert sum(path.stat().st_size for path in tmp_path.glob("bevel-*")) <= 2.5 * MB
    assert (tmp_path / "notes.txt").exists()


def test_weights_too_large_for_the_store_still_load(graphs, tmp_path):
    assert all(sent_to_load(graphs[0], f"local?folder={tmp_path}&store=100kB") > MB for _ in "12")
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 100_000


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[::-1]])
def test_a_damaged_file_is_sent_again(graphs, tmp_path, damage):
    url = f"local?folder={tmp_path}"
    sent_to_load(graphs[0], url)
    for path in tmp_path.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert sent_to_load(graphs[0], url) > MB
    assert sent_to_load(graphs[0], url) < 1000
