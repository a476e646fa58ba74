"""Fills the templates. A page holds all that it needs, and its policy lets it run and fetch nothing else."""

import base64
import functools
import gzip
import hashlib
import json
import shlex
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from importlib import resources
from typing import Any

import jinja2
import pandas as pd
from plotly.offline import get_plotlyjs

from analysis import units
from analysis.report import contents, series
from analysis.run import Run

_SCRIPTS = ("dom.js", "charts.js", "tree.js", "detail.js", "page.js")
_SECTIONS = ("heading", "problems", "about")


@dataclass(frozen=True)
class Snapshot:
    title: str
    sections: dict[str, str]
    """HTML, by the id of the element that holds it."""
    data: dict[str, Any]


def snapshot(run: Run) -> Snapshot:
    info, alarms, findings = run.info, contents.alarms(run), contents.records(run.findings())
    nodes = contents.tree(run, alarms, findings)
    facts = dict(run=run, info=info, steps=contents.summary(run), remarks=contents.remarks(run), node_count=len(nodes))
    facts.update(alarms=alarms, findings=findings, notes=contents.records(run.notes().drop_duplicates("topic")))
    marks = [dict(kind=alarm["kind"], step=alarm["step"]) for alarm in alarms]
    data = dict(state=info.state, ranks=len(info.ranks), nodes=nodes, curves=series.curves(run), alarms=marks)
    return Snapshot(run.name or run.id, {name: _render(f"{name}.html", **facts) for name in _SECTIONS}, data)


def report(run: Run) -> bytes:
    taken = snapshot(run)
    return _run_page(taken, data=_packed(to_json(dict(taken.data, histories=series.histories(run)))))


def live_page(taken: Snapshot) -> bytes:
    return _run_page(taken, data=None)


def runs_page(runs: pd.DataFrame) -> bytes:
    return _encoded(_render("runs.html", runs=runs.fillna({"name": "", "host": ""})[::-1].to_dict("records")))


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
    command=shlex.join,
    moment=lambda time_ns: f"{datetime.fromtimestamp(time_ns // 10**9, UTC).astimezone():%Y-%m-%d %H:%M %Z}",
)


def _render(template: str, **facts: Any) -> str:
    return _TEMPLATES.get_template(template).render(facts)
