"""Posts notices from a thread of its own, at a limited rate, and again until the webhook takes them."""

import http.client
import json
import math
import threading
import time
import urllib.error
import urllib.request
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from analysis.notices.message import Notice, payload

MAX_WAITING = 1000
_MAX_RETRY_AFTER_S = 3600


@dataclass(frozen=True)
class Pace:
    gap_s: float = 1.0
    """Between two posts, which is Slack's limit. It is also the first wait after a failure."""
    posts_in_window: int = 10
    window_s: float = 60.0
    timeout_s: float = 10.0
    longest_wait_s: float = 60.0
    closing_s: float = 3.0


class Failure(NamedTuple):
    cause: str
    is_final: bool = False
    """True if the webhook has refused the post itself, so that another attempt would not help."""
    retry_after_s: float = 0.0


class Webhook:
    def __init__(self, url: str, shown: str, log: Callable[[str], None], pace: Pace = Pace()) -> None:
        """`shown` stands for the URL in the log."""
        self._url = url
        self._shown = shown
        self._log = log
        self._pace = pace
        self._opener = urllib.request.build_opener(_NoRedirects)
        self._changed = threading.Condition()
        self._waiting: list[Notice] = []
        """A notice stays here while it is being posted."""
        self._posted_at = deque([-math.inf], maxlen=pace.posts_in_window)
        self._next_post_at = 0.0
        self._is_closing = False
        threading.Thread(target=self._post_forever, daemon=True).start()

    def add(self, notices: list[Notice]) -> None:
        """Never waits for the webhook."""
        with self._changed:
            for notice in notices:
                if len(self._waiting) < MAX_WAITING or notice.event != "alarm":
                    self._waiting.append(notice)
                else:
                    self._give_up([notice], f"{MAX_WAITING:,} others are waiting")
            self._changed.notify_all()

    def close(self) -> None:
        """Tries once more, and logs the notices that are left."""
        with self._changed:
            self._is_closing = True
            self._next_post_at = min(self._next_post_at, time.monotonic() + self._pace.gap_s)
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._waiting, self._pace.closing_s)
            self._give_up(self._waiting, "the daemon is stopping")
            self._waiting = []

    def _post_forever(self) -> None:
        wait_s = 0.0
        while True:
            notices = self._next_notices()
            failure = self._post(payload(notices))
            if failure and not failure.is_final:
                if not wait_s:
                    self._log(
                        f"cannot post to {self._shown}: {failure.cause}. Notices are kept, and will be sent again."
                    )
                wait_s = min(max(2 * wait_s, self._pace.gap_s), self._pace.longest_wait_s)
                self._schedule(max(wait_s, failure.retry_after_s), done=0)
                continue
            if failure:
                self._give_up(notices, f"{self._shown} has refused it with {failure.cause}")
            elif wait_s:
                self._log(f"can post to {self._shown} again")
            wait_s = 0.0
            self._schedule(self._pace.gap_s, done=len(notices))

    def _next_notices(self) -> list[Notice]:
        """Waits until there is a notice and a post is allowed. All that have come by then share the post."""
        with self._changed:
            while (left_s := self._next_post_at - time.monotonic()) > 0 or not self._waiting:
                self._changed.wait(left_s if self._waiting else None)
            return list(self._waiting)

    def _schedule(self, wait_s: float, done: int) -> None:
        with self._changed:
            del self._waiting[:done]
            self._posted_at.append(time.monotonic())
            self._next_post_at = self._posted_at[-1] + wait_s
            if len(self._posted_at) == self._pace.posts_in_window and not self._is_closing:
                self._next_post_at = max(self._next_post_at, self._posted_at[0] + self._pace.window_s)
            self._changed.notify_all()

    def _post(self, body: dict[str, Any]) -> Failure | None:
        headers = {"Content-Type": "application/json", "User-Agent": "nodetrace"}
        request = urllib.request.Request(self._url, json.dumps(body).encode(), headers)
        try:
            self._opener.open(request, timeout=self._pace.timeout_s).close()
        except urllib.error.HTTPError as error:
            with error:
                asked = error.headers.get("Retry-After", "").strip()
                retry_after_s = min(float(asked), _MAX_RETRY_AFTER_S) if asked.isdecimal() else 0
                return Failure(f"HTTP {error.code}", error.code < 500 and error.code not in (408, 429), retry_after_s)
        except OSError as error:
            return Failure(str(getattr(error, "reason", error)))
        except (http.client.HTTPException, ValueError) as error:  # its text may quote the URL
            return Failure(type(error).__name__)
        return None

    def _give_up(self, notices: list[Notice], reason: str) -> None:
        for notice in notices:
            self._log(f"this notice was not posted, as {reason}: {' '.join(notice.text().split())}")


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow a redirect with a GET that has no body, and report success."""

    def redirect_request(self, *arguments: object, **options: object) -> None:
        return None
