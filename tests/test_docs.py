import re

from support import ROOT, python_with_torch

import analysis
from tracer.core.settings import OPTIONS
from tracer.protocol.tables import TABLES


def test_the_format_page_lists_each_table_s_columns():
    page = (ROOT / "docs/reference/format.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \|[^|]*\| (`.*`) \|$", page, re.MULTILINE)
    documented = {table: re.findall(r"`(\w+)`", columns) for table, columns in rows}
    assert documented == {name: list(table.columns) for name, table in TABLES.items()}


def test_each_option_is_documented():
    page = (ROOT / "docs/reference/tracing.md").read_text()
    assert [name for name in OPTIONS if f"`{name}`" not in page] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    links = [
        (page.parent / path if path else page, anchor)
        for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md"))
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text())
    ]
    broken = [(path, anchor) for path, anchor in links if not path.exists() or (anchor and anchor not in anchors(path))]
    assert len(links) > 50 and broken == []


def test_the_readme_lists_each_page():
    readme = (ROOT / "README.md").read_text()
    pages = [page.relative_to(ROOT) for page in ROOT.glob("docs/**/*.md")]
    assert [page for page in pages if f"]({page}) |" not in readme] == []


def test_the_demo(tmp_path):
    output = python_with_torch(ROOT / "examples/digits.py").stdout
    assert "Digits.conv2" in output
    assert (tmp_path / "timing.png").read_bytes().startswith(b"\x89PNG")
    run = analysis.open_run("traces")
    loss = run.steps().loss
    assert run.findings().to_dict("records") == []
    assert len(loss) == 150 and loss.iloc[-1] < loss.iloc[0] / 5
