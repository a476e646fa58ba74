"""Fills the templates. A page holds all that it needs, and its policy lets it run and fetch nothing else."""

import base64
import functools
import gzip
import hashlib
import json
import re
import shlex
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from analysis import units
from analysis.errors import NotFound
from analysis.info import RunInfo
from analysis.overview import Overview
from analysis.report import comparison, contents, heat, series
from analysis.run import Run
from analysis.selection import nearest_node, node_names
from analysis.source import Source
from analysis.sql import one_database

_SCRIPTS = dict(
    run=("dom", "asking", "view", "charts", "curves", "heat", "ranks", "tail", "tree", "detail", "live", "page"),
    compare=("dom", "asking", "view", "charts", "compare"),
    runs=("dom", "asking", "runs"),
)
_SECTIONS = ("heading", "alarm-list", "finding-list", "step-parts", "costs", "about")
_MOST_PLACES = 8
_MARKS = 50
"""Of alarms, and of findings. More lines than this would hide a chart."""
_CALL = re.compile(r"(\b(?:tracer|run|analysis)\.\w+\([^()]*\))")


@dataclass(frozen=True)
class Snapshot:
    title: str
    sections: dict[str, str]
    """HTML, by the id of the element that holds it."""
    data: dict[str, Any]


@one_database()
def snapshot(run: Run) -> Snapshot:
    overview = Overview(Source(run.dir, run.id))
    info, alarms, findings = run.info, contents.alarms(overview), contents.records(run.findings())
    nodes, steps = contents.tree(run, alarms, findings, overview), contents.summary(run)
    facts = dict(run=run, info=info, steps=steps, remarks=contents.remarks(run), node_count=len(nodes))
    facts.update(alarms=alarms, findings=findings, notes=contents.records(overview.notes))
    facts.update(overview=overview, node_names={node["node"] for node in nodes})
    ranks = len(info.ranks)
    data = dict(state=info.state, ranks=ranks, nodes=nodes, last_step=steps["last_step"])
    data.update(curves=series.curves(run), scalars=series.scalars(run))
    data.update(heat=heat.maps(run, [node["node"] for node in nodes if node.get("is_mask")]))
    blamed = [overview.where.first, *(row["rank"] for row in (*alarms, *findings))]
    data.update(blamed_rank=next((rank for rank in blamed if rank is not None), None))
    data.update(of_each_rank=series.of_each_rank(run, ranks) if ranks > 1 else [])
    for topic, rows in dict(alarms=alarms, findings=findings).items():
        data[topic] = [dict(step=row["step"]) for row in rows[:_MARKS]]
    sections = {name: _render(f"{name}.html", **facts) for name in _SECTIONS}
    return Snapshot(_title_of(run.name) or run.id, sections | dict(where=where_section(overview, info)), data)


def where_section(overview: Overview, info: RunInfo) -> str:
    """A healthy run has one only while it is live."""
    lines = overview.trouble_lines() or (overview.where.lines(_MOST_PLACES) if info.outcome == "live" else [])
    facts = dict(lines=lines, has_trouble=overview.where.has_trouble, memory_errors=overview.memory_errors)
    return _render("where.html", info=info, **facts)


def alarm_section(source: Source, overview: Overview, info: RunInfo) -> tuple[list[dict[str, Any]], str]:
    """For the news: what a banner says of each alarm, and their cards."""
    alarms, nodes = contents.alarms(overview), set(node_names(source))
    cards = [dict(row, owner=nearest_node(row["node"], nodes)) for row in alarms]
    brief = [
        dict(step=row["step"], time_ns=row["time_ns"] or 0, headline=(row["message"] or "").partition("\n")[0])
        for row in alarms
    ]
    return brief, _render("alarm-list.html", alarms=cards, info=info)


@one_database()
def report(run: Run) -> bytes:
    taken = snapshot(run)
    histories = dict(histories=series.histories(run))
    histories["rank_histories"] = series.rank_histories(run) if taken.data["ranks"] > 1 else []
    return _run_page(taken.title, taken.sections, data=_packed(to_json(taken.data | histories)))


def live_page(run: Run) -> bytes:
    """Only the heading. The page asks for the rest, the alarms first."""
    heading = _render("heading.html", run=run, info=run.info, steps=None, remarks=[])
    sections = dict.fromkeys([*_SECTIONS, "where"], "") | dict(heading=heading)
    return _run_page(_title_of(run.name) or run.id, sections, data=None)


@one_database()
def comparison_page(runs: list[Run], is_live: bool = False) -> bytes:
    if not 2 <= len(runs) <= comparison.MOST_RUNS:
        raise NotFound(f"a comparison takes 2 to {comparison.MOST_RUNS} runs, not {len(runs)}")
    titles = [_title_of(run.name) for run in runs]
    names = [title if title and titles.count(title) == 1 else run.id for title, run in zip(titles, runs, strict=True)]
    data = _packed(to_json(dict(names=names, charts=comparison.charts(runs))))
    facts = dict(runs=runs, names=names, setup=comparison.setup(runs), differences=comparison.differences(runs))
    return _encoded(_render("compare.html", data=data, is_live=is_live, **facts, **_code("compare")))


def runs_page(runs: list[dict[str, Any]], unreadable: dict[str, str], is_whole: bool) -> bytes:
    """The list of runs, or only the rows of its table."""
    return _encoded(
        _render("runs.html" if is_whole else "run-rows.html", runs=runs, unreadable=unreadable, **_code("runs"))
    )


def error_page(message: str) -> bytes:
    return _encoded(_render("error.html", message=message))


def to_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()


def _run_page(title: str, sections: dict[str, str], data: str | None) -> bytes:
    return _encoded(_render("run.html", title=title, sections=sections, data=data, **_code("run")))


@functools.cache
def _code(page: str) -> dict[str, str]:
    assets = resources.files(__package__).joinpath("assets")
    script = "\n".join(assets.joinpath(f"{name}.js").read_text("utf-8") for name in _SCRIPTS[page])
    library = get_plotlyjs().encode() if "charts" in _SCRIPTS[page] else b""
    codes = filter(None, [script.encode(), library])
    hashes = " ".join(f"'sha256-{base64.b64encode(hashlib.sha256(code).digest()).decode()}'" for code in codes)
    return dict(script=script, library=_packed(library), hashes=hashes)


def _title_of(name: str | None) -> str | None:
    """None for a name with nothing to see, on which nobody could click."""
    return name if name and any(char.isprintable() and not char.isspace() for char in name) else None


def _packed(data: bytes) -> str:
    return base64.b64encode(gzip.compress(data, compresslevel=5, mtime=0)).decode()


def _encoded(page: str) -> bytes:
    return page.encode(errors="replace")  # a path need not be UTF-8


def _duration(time_ns: float) -> str:
    return units.duration(time_ns) if time_ns < 100e9 else str(timedelta(seconds=time_ns // 1e9))


def _with_code(text: str) -> Markup:
    parts = enumerate(_CALL.split(text))
    return Markup().join(Markup("<code>{}</code>").format(part) if at % 2 else part for at, part in parts)


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("analysis.report", "assets"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(
    count=lambda number: f"{number:,.0f}",
    number=lambda number: f"{number:.4g}".replace("nan", "NaN").replace("inf", "Inf"),
    duration=_duration,
    size=units.size,
    flops=units.flops,
    title_of=_title_of,
    with_code=_with_code,
    command=shlex.join,
    moment=lambda time_ns: f"{datetime.fromtimestamp(time_ns // 10**9, UTC).astimezone():%Y-%m-%d %H:%M %Z}",
)


def _render(template: str, **facts: Any) -> str:
    return _TEMPLATES.get_template(template).render(facts)
