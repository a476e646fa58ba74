import re

from support import ROOT, python

import analysis
from tracer.core.settings import OPTIONS
from tracer.protocol.tables import TABLES


def test_the_format_page_lists_each_table_s_columns():
    rows = re.findall(r"^\| `(\w+)` \|[^|]*\| (`.*`) \|$", (ROOT / "docs/format.md").read_text(), re.MULTILINE)
    documented = {table: re.findall(r"`(\w+)`", columns) for table, columns in rows}
    assert documented == {name: list(table.columns) for name, table in TABLES.items()}


def test_each_option_is_documented():
    page = (ROOT / "docs/tracing.md").read_text()
    assert [name for name in OPTIONS if f"`{name}`" not in page] == []


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [page.parent / link for page in pages for link in re.findall(r"\]\(([\w./-]+)[)#]", page.read_text())]
    assert len(links) > 5 and [link for link in links if not link.exists()] == []


def test_the_demo(tmp_path):
    output = python(ROOT / "examples/digits.py").stdout
    assert "Digits.conv2" in output
    assert (tmp_path / "timing.png").read_bytes().startswith(b"\x89PNG")
    run = analysis.open_run("traces")
    loss = run.steps().loss
    assert run.findings().to_dict("records") == []
    assert len(loss) == 150 and loss.iloc[-1] < loss.iloc[0] / 5
