"""A notice, and the JSON that carries some to a webhook."""

import html
import os
import re
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from tracer.protocol.text import printable

MAX_LISTED = 100
MAX_IN_TEXT = 8
_MAX_NOTICE_CHARACTERS = 800
_MAX_NAME_CHARACTERS = 100

Event = Literal["alarm", "hang", "failed", "killed"]
_HEADLINES = dict(alarm="has an alarm", hang="hangs", failed="has failed", killed="was killed")


@dataclass(frozen=True)
class Notice:
    event: Event
    run: str
    name: str | None
    rank: int
    step: int | None
    message: str
    id: str = field(default_factory=lambda: os.urandom(8).hex())
    """The same in each attempt to post it, so that a receiver can tell a repeat."""

    def text(self) -> str:
        title = f"{printable(self.name)[:_MAX_NAME_CHARACTERS]} ({self.run})" if self.name else self.run
        message = "\n".join(map(printable, self.message[:_MAX_NOTICE_CHARACTERS].splitlines()))
        return f"Run {title} {_HEADLINES[self.event]}:\n{message}" + "..." * (
            len(self.message) > _MAX_NOTICE_CHARACTERS
        )


def payload(notices: list[Notice]) -> dict[str, Any]:
    """A hang or an end comes before alarms, so that many alarms cannot hide it."""
    notices = sorted(notices, key=lambda notice: notice.event == "alarm")
    paragraphs = [notice.text() for notice in notices[:MAX_IN_TEXT]]
    if rest := Counter(notice.event for notice in notices[MAX_IN_TEXT:]):
        counts = ", ".join(f"{event}: {count:,}" for event, count in rest.items())
        paragraphs.append(f"And {rest.total():,} more ({counts}). `collector runs` and `collector show` have them.")
    return dict(
        text=_for_slack("\n\n".join(paragraphs)),
        mrkdwn=False,
        unfurl_links=False,
        unfurl_media=False,
        notices=[asdict(notice) for notice in notices[:MAX_LISTED]],
        unlisted=len(notices[MAX_LISTED:]),
    )


def _for_slack(text: str) -> str:
    """Slack makes links and mentions of `<...>`. Other chats that take its format also notify on a bare `@channel`."""
    return re.sub(r"(?<![^\W_])@(?=\w)", "@\N{ZERO WIDTH SPACE}", html.escape(text, quote=False))
