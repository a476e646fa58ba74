"""What the tests of the report and of the live page share."""

from analysis.overview import Overview
from analysis.source import Source

HOSTILE = [
    "<script>",
    "</script><img src=x onerror=console.error(1)>",
    '"><b id=injected>',
    "<!--",
    "[bold]",
    "$x$",
    "'; DROP TABLE timings; --",
    "{{ 7 * 7 }}",
    "__proto__",
    "a&b=%20 +?",
]


def row(page, name):
    return page.get_by_role("tree").get_by_title(name, exact=True)


def shown_nodes(page):
    return page.get_by_role("treeitem").evaluate_all("rows => rows.map(row => row.title)")


def drawn(page, title, line):
    """The points of a chart's line, as Plotly has them."""
    chart = page.locator("figure", has=page.locator("figcaption b", has_text=title)).locator(".js-plotly-plot")
    x, y = chart.evaluate("(chart, name) => ['x', 'y'].map(axis => chart.data.find(t => t.name === name)[axis])", line)
    return dict(zip(x, y, strict=True))


def shown_times(run):
    """The times of a run's training steps as `collector show` gives them, without each node's first call."""
    return Overview(Source(run.dir, run.id)).timings["training"]
