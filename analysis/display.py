"""How a run shows itself in a notebook."""

import html
import shlex
from typing import TYPE_CHECKING, Any

import pandas as pd

from analysis.overview import Overview
from analysis.report import contents
from analysis.source import Source
from analysis.units import duration
from tracer.protocol.text import printable

if TYPE_CHECKING:
    from analysis.run import Run

_ROWS = 5
_ALARMS = "SELECT arg_min(message, step) AS message FROM alarms GROUP BY rank, alarm_id ORDER BY min((step, position))"


def as_html(run: "Run") -> str:
    info, facts = run.info, contents.summary(run)
    summary = [info.state + (f" ({info.reason})" if info.reason else ""), f"{facts['steps']:,} steps"]
    summary += [f"{len(info.ranks)} ranks"] * (len(info.ranks) > 1)
    if facts["steps"]:
        summary += [f"median {duration(facts['median_ns'])}", f"level {facts['level']}"]
    overview = Overview(Source(run.dir, run.id))
    summary += overview.loss_lines()
    if facts["losses"] and not overview.loss_lines():
        summary.append(f"loss {facts['first_loss']:.4g} to {facts['last_loss']:.4g}")
    parts = [
        f"<p><b>Run {_text(run.name or run.id)}</b>: {_text(', '.join(summary))}<br>",
        f"<small>{_text(f'{run.id} in {run.dir}')}<br>{_text(shlex.join(info.command))}</small></p>",
    ]
    alarms = ["\n".join(map(_text, message.split("\n"))) for message in run.sql(_ALARMS).message]
    parts += _section("Alarms", [f"<pre>{alarm}</pre>" for alarm in alarms], "run.alarms()")
    findings = [
        f"{_text(row.message)}<br><small>{_text(row.evidence)}<br>Next: {_text(row.next_step)}</small>"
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
    parts += _section("Notes", list(map(_text, run.notes().drop_duplicates("topic").message)), "run.notes()")
    # These classes keep MathJax from reading a name such as $x$ as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _section(title: str, items: list[str], call: str) -> list[str]:
    more = [f"and {len(items) - _ROWS:,} more in <code>{call}</code>"] * (len(items) > _ROWS)
    return [f"<b>{title}</b><ul>", *(f"<li>{item}</li>" for item in items[:_ROWS] + more), "</ul>"] if items else []


def _text(value: Any) -> str:
    return html.escape(printable(str(value))).replace("$", "<span>$</span>")
