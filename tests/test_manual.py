"""The manual's links lead somewhere, and it names the flags that there are."""

import re
from pathlib import Path

import pytest
import typer

from bevel.cli.commands import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / f"{name}.md" for name in ("README", "CONTRIBUTING", "SECURITY")]
PAGES += sorted(ROOT.glob("docs/*.md"))


def prose_of(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))


def links_in(page):
    """The relative ones."""
    addresses = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose_of(page)))
    return [address for address in addresses if not re.match(r"\w+:", address)]


def anchors_of(page):
    """As GitHub makes them of headings."""
    headings = re.findall(r"(?m)^#+ (.+)", prose_of(page))
    return {re.sub(r"[^\w\- ]", "", one.strip().lower()).replace(" ", "-") for one in headings}


def broken_links(page):
    def resolves(link):
        name, _, anchor = link.partition("#")
        path = page.parent / name if name else page
        return path.exists() and (not anchor or anchor in anchors_of(path))

    return [link for link in links_in(page) if not resolves(link)]


def flags_of(command):
    own = {name for parameter in command.params for name in parameter.opts[:1]}
    inner = (flags_of(one) for one in getattr(command, "commands", {}).values())
    return {name for name in own.union(*inner) if name.startswith("--")}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    assert broken_links(page) == []


def test_a_broken_link_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "## `Model.run`, twice\n```sh\n# Comment\n```\n"
        "[a](#modelrun-twice) [`b`](page.md#comment) [c](gone.md)\n"
        "[d](https://example.org) `e[0](f)`"
    )
    assert broken_links(page) == ["page.md#comment", "gone.md"]


def test_the_readme_leads_to_every_page():
    readme, *others = PAGES
    assert set(others) <= {ROOT / link for link in links_in(readme)}


def test_every_flag_is_in_the_manual():
    text = "".join(page.read_text("utf-8") for page in PAGES).replace("--no-bias", "--bias")
    assert flags_of(typer.main.get_command(app)) - set(re.findall(r"--[a-z0-9-]+", text)) == set()
