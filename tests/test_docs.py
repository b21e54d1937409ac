"""The docs' Python examples run, and their links lead somewhere."""

import re

import pytest
from processes import ROOT

PAGES = {page: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
EXAMPLES = {
    f"{page.name}-{index}": code
    for page in sorted(PAGES)
    for index, code in enumerate(re.findall(r"```python\n(import.*?|from.*?)```", PAGES[page], re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(EXAMPLES[name], {})
    assert not re.search(r"\b(nan|inf)\b", capsys.readouterr().out)


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^)]+)\)", PAGES[page])):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_the_tables_are_those_of_the_results():
    from bench.tables import pages

    assert all(PAGES[page] == text for page, text in pages().items()), "run python -m bench.tables"
