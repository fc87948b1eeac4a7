"""A profile in each of its formats. The page is looked at in a real browser."""

import csv
import io
import itertools
import json
import shutil
from html.parser import HTMLParser

import pytest

import bevel
from bevel import Profile, ProfileRow, Timing
from tests.support import Graph
from tests.support.needs import require

HOSTILE = '=1+1;@x</title></svg><script>document.title = "run"</script>\x1b[31m,"\n'
PROFILE = Profile(
    (
        ProfileRow("a", (HOSTILE,), ("Conv",), (1, 8), 0.004, 200_000_000, 2_000_000, 0.8),
        ProfileRow("b", ("soft",), ("Softmax",), (1, 8), 0.0002, 0, 64, 0.04, ((1, 8),), (0,)),
        ProfileRow("c", ("dense",), ("Gemm",), (1, 8), 0.0008, 800_000, 800_000, 0.16, (), (0, 1)),
    ),
    Timing((0.0051,), {HOSTILE: (1, 8)}),
    peak_operations_per_second=100e9,
    peak_bytes_per_second=10e9,
    peak_cache_bytes_per_second=50e9,
)


def test_json_has_rates_against_the_peaks():
    record = json.loads(PROFILE.render("json"))
    keys = ("gflops", "share_of_peak", "gigabytes_per_second", "share_of_bandwidth")
    assert [record["rows"][0][key] for key in keys] == pytest.approx([50, 0.5, 0.5, 0.05])
    assert (record["kernels_ms"], record["median_ms"]) == pytest.approx((5, 5.1))
    assert record["rows"][0]["nodes"] == [HOSTILE]


def test_csv_keeps_names_as_text():
    rows = list(csv.DictReader(io.StringIO(PROFILE.render("csv"))))
    assert [float(row["seconds"]) for row in rows] == [0.004, 0.0002, 0.0008]
    assert rows[0]["nodes"].startswith("'=1+1;'@x")


def test_the_trace_has_slices_in_order_that_never_overlap():
    events = json.loads(PROFILE.render("trace"))["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    assert [event["dur"] for event in slices] == [4000, 200, 800]
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(slices))


def test_the_table_shows_the_sum_and_the_whole():
    text = PROFILE.render()
    assert "all kernels     5 ms\nwhole model     5.1 ms" in text
    assert "\x1b" not in text


def test_a_file_s_ending_chooses_its_format(tmp_path):
    for name, kind in ("a.HTML", "html"), ("a.trace.json", "trace"), ("a.json", "json"):
        PROFILE.save(tmp_path / name)
        assert (tmp_path / name).read_text("utf-8") == PROFILE.render(kind)
    with pytest.raises(bevel.InputError, match="gives no format"):
        PROFILE.save(tmp_path / "model.onnx")
    with pytest.raises(bevel.InputError, match="cannot write"):
        PROFILE.save(tmp_path / "none" / "a.csv")


def test_the_page_in_a_browser(tmp_path):
    from playwright.sync_api import sync_playwright

    require(chromium := shutil.which("chromium"), "chromium")
    PROFILE.save(path := tmp_path / "profile.html")
    with sync_playwright() as playwright:
        page, fetched, errors = (
            playwright.chromium.launch(executable_path=chromium).new_page(),
            [],
            [],
        )
        page.on("request", lambda request: fetched.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(path.as_uri())
        assert (fetched, page.title()) == ([path.as_uri()], "Bevel profile: local")
        assert "</svg><script>" in page.locator("tbody tr").first.inner_text()

        boxes = page.locator(".graph .box rect").all()
        greens = [int(box.get_attribute("fill")[3:5], 16) for box in boxes]
        assert greens[0] < greens[2] < greens[1]  # The slower, the redder.
        assert boxes[0].bounding_box()["y"] < boxes[1].bounding_box()["y"]
        assert page.locator(".graph .edge").count() == 3

        # At 100 and 1 operations a byte, and 50 and 1 GFLOP/s: by the plot's own labels.
        def at(selector, name):
            return float(page.locator(f".roofline {selector}").first.get_attribute(name))

        assert at(".dot[data-row='0']", "cx") == at("text[text-anchor=middle]:text-is('100')", "x")
        assert at(".dot[data-row='2']", "cy") + 4 == at("text[text-anchor=end]:text-is('1')", "y")

        page.locator(".box[data-row='2']").click()
        assert "dense" in page.locator("tr.chosen").inner_text()
        page.get_by_text("order", exact=True).click()
        assert page.locator("tbody td:first-child").all_inner_texts() == ["0", "1", "2"]
        assert not errors


def test_a_model_without_arithmetic_still_has_a_page():
    g = Graph()
    assert "no arithmetic to plot" in g.output(g.Neg(g.input((3,)))).load().profile().render("html")


class Tags(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.names, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, name, _):
        self.names.add(name)

    def handle_data(self, text):
        self.text += text


def test_objects_show_as_tables_in_a_notebook():
    g = Graph()
    g.output(g.Neg(g.input((3,), name="<img src=x>")))
    artifact = bevel.compile(g.model())
    with bevel.load(artifact, device="local") as model:
        for shown in artifact, model, model.benchmark(), model.profile(), bevel.check(g.model()):
            tags = Tags(shown._repr_html_())
            assert "<img src=x>" in tags.text
            assert tags.names <= {"table", "thead", "tbody", "tr", "th", "td", "p"}
        assert model.device.target in Tags(model.device._repr_html_()).text
