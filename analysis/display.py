"""How a run shows itself in a notebook."""

import html
import shlex
from typing import TYPE_CHECKING, Any

import pandas as pd

from analysis.overview import Overview, ending_of
from analysis.report import contents
from analysis.source import Source
from analysis.units import duration
from tracer.protocol.text import printable

if TYPE_CHECKING:
    from analysis.run import Run

_ROWS = 5


def as_html(run: "Run") -> str:
    info, facts = run.info, contents.summary(run)
    summary = [ending_of(info), f"{facts['steps']:,} steps"]
    summary += [f"{len(info.ranks)} ranks"] * (len(info.ranks) > 1)
    if facts["steps"]:
        summary += [f"median {duration(facts['median_ns'])}", f"level {facts['level']}"]
    overview = Overview(Source(run.dir, run.id))
    summary += overview.loss_lines()
    if facts["losses"] and not overview.loss_lines():
        summary.append(f"loss {facts['first_loss']:.4g} to {facts['last_loss']:.4g}")
    summary += overview.scaler_lines()
    parts = [
        f"<p><b>Run {_text(run.name or run.id)}</b>: {_text(', '.join(summary))}<br>",
        f"<small>{_text(f'{run.id} in {run.dir}')}<br>{_text(shlex.join(info.command))}</small></p>",
    ]
    parts += _section("Where the ranks are", list(map(_text, overview.trouble_lines())), "collector where")
    alarms = [
        _prefix(overview, rank) + "<pre>" + "\n".join(map(_text, message.split("\n"))) + "</pre>"
        for rank, message in zip(overview.alarms["rank"], overview.alarms.message, strict=True)
    ]
    parts += _section("Alarms", alarms, "run.alarms()")
    findings = [
        f"{_prefix(overview, row.rank)}{_text(row.message)}<br>"
        f"<small>{_text(row.evidence)}<br>Next: {_text(row.next_step)}</small>"
        for row in run.findings().itertuples()
    ]
    parts += _section("Findings", findings, "run.findings()") or ["<p>No findings.</p>"]
    if facts["steps"] and facts["level"] < 1000:
        parts.append("<p>Most findings need the statistics that <code>tracer.set_trace_level(1000)</code> records.</p>")
    for kind, all_times in overview.timings.items():
        timing, title = all_times.head(_ROWS), "slowest nodes" + f" in {kind}" * (len(overview.kinds) > 1)
        times = timing[["forward_self_ns", "backward_self_ns"]].map(lambda ns: "" if pd.isna(ns) else duration(ns))
        table = pd.concat([timing.node.map(printable), timing.share.map("{:.0%}".format), times], axis=1)
        parts.append(table.set_axis([title, "share", "forward", "backward"], axis=1).to_html(index=False, border=0))
    notes = [_prefix(overview, note.ranks) + _text(note.message) for note in overview.notes.itertuples()]
    parts += _section("Notes", notes, "run.notes()")
    # These classes keep MathJax from reading a name such as $x$ as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _prefix(overview: Overview, ranks: Any) -> str:
    words = overview.on_ranks(ranks).strip()
    return words and f"{words.capitalize()}: "


def _section(title: str, items: list[str], call: str) -> list[str]:
    more = [f"and {len(items) - _ROWS:,} more in <code>{call}</code>"] * (len(items) > _ROWS)
    return [f"<b>{title}</b><ul>", *(f"<li>{item}</li>" for item in items[:_ROWS] + more), "</ul>"] if items else []


def _text(value: Any) -> str:
    return html.escape(printable(str(value))).replace("$", "<span>$</span>")
