"""In Chromium, every page and notebook view has its tables, and shows names just as they are."""

import shutil
from dataclasses import replace

import pytest

from bevel import Profile, ProfileRow, Timing
from bevel.offload.reports import OffloadReport
from bevel.results import LayerError, Quantization
from tests.support.needs import require

NAME = """Q&A's <b>"x"</b> &amp;"""


def profile():
    row = ProfileRow("kernel", (NAME,), ("Conv",), (1, 8), 0.004, 200_000_000, 2_000_000, 1.0)
    return Profile((row,), Timing((0.005,), {NAME: (1, 8)}), 100e9, 10e9, 50e9)


def offload():
    ours = {"name": NAME, "operator": "Conv", "subgraph": 0, "reason": None, "sources": []}
    theirs = {"name": NAME, "operator": "Odd", "subgraph": None, "reason": NAME, "sources": [0]}
    subgraph = {"nodes": 1, "inputs": ["Q&A's"], "outputs": ["y"], "bits": None}
    facts = {"host": "LiteRT", "target": "x86-64-v3", "options": {"deny_list": NAME}}
    return OffloadReport(
        facts | {"is_calibrating": False, "nodes": [ours, theirs], "subgraphs": [subgraph]}
    )


def quantization():
    return Quantization(0.01, (LayerError(NAME, "Conv", "int8", 0.01),), 8, 2, (), None)


@pytest.fixture(scope="module")
def page():
    from playwright.sync_api import sync_playwright

    require(chromium := shutil.which("chromium"), "chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium).new_page()


def assert_names_are_text(page, tooltips):
    assert any(NAME in text for text in page.locator("td").all_text_contents())
    shown = page.eval_on_selector_all(
        "svg title, [title]", "all => all.map(one => one.title ?? one.textContent)"
    )
    assert [NAME in text for text in shown] == [True] * tooltips
    assert not page.locator("b").count() and "<td" not in page.locator("body").inner_text()


def test_pages(page, tmp_path):
    profile().save(tmp_path / "profile.html")
    offload().save(tmp_path / "offload.html")
    quantization().save_report(tmp_path / "quantization.html")
    for name, tooltips in ("profile", 3), ("offload", 2), ("quantization", 0):
        page.goto((tmp_path / f"{name}.html").as_uri())
        assert page.evaluate("document.compatMode") == "CSS1Compat"
        assert_names_are_text(page, tooltips)


def test_a_decoders_page_has_both_phases_and_each_answers_its_own_clicks(page, tmp_path):
    token = profile()
    prompt = replace(token, rows=(replace(token.rows[0], seconds=0.25), *token.rows))
    replace(token, prompt=prompt).save(path := tmp_path / "profile.html")
    page.goto(path.as_uri())
    assert page.locator("h1").all_inner_texts() == ["Profile: prompt", "Profile: generation"]
    assert page.locator("#prompt .heat").all_inner_texts() == ["250.000", "4.000"]
    page.locator("#generation .box").click()
    assert page.locator("tr.chosen .heat").all_inner_texts() == ["4.000"]


def test_notebook_views(page):
    for shown, tooltips in (profile(), 0), (offload(), 2), (quantization(), 0):
        page.set_content(shown._repr_html_())
        assert_names_are_text(page, tooltips)
