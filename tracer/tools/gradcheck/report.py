"""What `gradcheck` returns."""

from dataclasses import dataclass, field

from tracer.checks.alarms import source_line
from tracer.protocol.text import printable

Details = list[tuple[str, str]]
_MAX_SHOWN = 5


@dataclass
class Finding:
    ok: bool | None
    """False for a fault, and None where something prevents a verdict."""
    subject: str
    """The input, parameter or output."""
    details: Details
    what: str = "gradient"


@dataclass
class Checked:
    """One node's result. No findings mean that it is right."""

    node: str
    findings: list[Finding]
    source: tuple[str | None, int | None] = None, None

    @property
    def ok(self) -> bool | None:
        return False if any(finding.ok is False for finding in self.findings) else None if self.findings else True

    def lines(self) -> list[str]:
        findings = [finding for finding in self.findings if finding.ok is self.ok][:_MAX_SHOWN]
        details = source_line(*self.source)
        for finding in findings:
            details += [(f"{finding.what} of", finding.subject)] if finding.subject else []
            details += finding.details
        width = max(13, *(len(label) for label, _ in details))
        headline = "no verdict on" if self.ok is None else f"wrong {findings[0].what} in"
        return [f"{headline} {self.node}", *(f"  {label:{width}}  {text}" for label, text in details)]


@dataclass(repr=False)
class Report:
    """Print it. It is true only if `ok` is."""

    ok: bool | None
    """True if the gradients are right, False if one is wrong, and None if something prevents a verdict."""
    node: str | None
    """The node to blame, if `ok` is False."""
    _lines: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.ok)

    def __repr__(self) -> str:
        return "gradcheck: " + "\n".join(map(printable, self._lines))


def summarize(results: list[Checked], name: str, witness: str = "finite differences") -> Report:
    """The last of `results` is the whole function, whose success makes up for a part without a verdict."""
    wrong, undecided = ([result for result in results if result.ok is ok] for ok in (False, None))
    ok = False if wrong else results[-1].ok
    shown = wrong or sorted(undecided, key=lambda result: result is not results[-1])
    lines = [f"{name} agrees with {witness}"] * bool(ok)
    lines += [line for result in shown[:_MAX_SHOWN] for line in result.lines()]
    if len(shown) > _MAX_SHOWN:
        lines.append(f"and likewise {len(shown) - _MAX_SHOWN:,} more nodes, up to {shown[-1].node}")
    if len(results) > 1:
        counts = {"right": len(results) - len(wrong) - len(undecided), "wrong": len(wrong), "undecided": len(undecided)}
        lines.append("nodes: " + ", ".join(f"{count:,} {name}" for name, count in counts.items() if count))
    return Report(ok, wrong[0].node if wrong else None, lines)
