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
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from analysis import catalog, units
from analysis.overview import Overview
from analysis.report import contents, series
from analysis.run import Run
from analysis.source import Source, one_database

_SCRIPTS = ("dom.js", "charts.js", "tree.js", "detail.js", "page.js")
_SECTIONS = ("heading", "problems", "costs", "about")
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
    nodes = contents.tree(run, overview, alarms, findings)
    facts = dict(run=run, info=info, steps=contents.summary(run), remarks=contents.remarks(run), node_count=len(nodes))
    facts.update(alarms=alarms, findings=findings, notes=contents.records(overview.notes))
    facts.update(overview=overview, node_names={node["node"] for node in nodes})
    data = dict(state=info.state, ranks=len(info.ranks), nodes=nodes, curves=series.curves(run))
    for topic, rows in dict(alarms=alarms, findings=findings).items():
        data[topic] = [dict(step=row["step"]) for row in rows[:_MARKS]]
    return Snapshot(run.name or run.id, {name: _render(f"{name}.html", **facts) for name in _SECTIONS}, data)


def report(run: Run) -> bytes:
    taken = snapshot(run)
    return _run_page(taken, data=_packed(to_json(dict(taken.data, histories=series.histories(run)))))


def live_page(taken: Snapshot) -> bytes:
    return _run_page(taken, data=None)


def runs_page(store: Path) -> bytes:
    runs, unreadable = [], {}
    for source in reversed(catalog.sources(store)):
        try:
            runs.append(catalog.describe(source))
        except (OSError, ValueError) as error:
            unreadable[source.id] = str(error)
    return _encoded(_render("runs.html", runs=runs, unreadable=unreadable))


def error_page(message: str) -> bytes:
    return _encoded(_render("error.html", message=message))


def to_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()


def _run_page(taken: Snapshot, data: str | None) -> bytes:
    return _encoded(_render("run.html", title=taken.title, sections=taken.sections, data=data, **_code()))


@functools.cache
def _code() -> dict[str, str]:
    script = "\n".join(resources.files(__package__).joinpath("assets", name).read_text("utf-8") for name in _SCRIPTS)
    codes = [script.encode(), get_plotlyjs().encode()]
    hashes = " ".join(f"'sha256-{base64.b64encode(hashlib.sha256(code).digest()).decode()}'" for code in codes)
    return dict(script=script, library=_packed(codes[1]), hashes=hashes)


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
    with_code=_with_code,
    command=shlex.join,
    moment=lambda time_ns: f"{datetime.fromtimestamp(time_ns // 10**9, UTC).astimezone():%Y-%m-%d %H:%M %Z}",
)


def _render(template: str, **facts: Any) -> str:
    return _TEMPLATES.get_template(template).render(facts)
