"""Serves a store's pages, read-only: python -m analysis.report.live STORE SOCKET

The first line of its stdin is the token. It ends when its stdin closes.
"""

import contextlib
import functools
import re
import socket
import sys
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from analysis.errors import NotFound
from analysis.report import access, listing, news, pages, series
from analysis.run import Run
from analysis.source import Source
from analysis.sql import one_database
from tracer.protocol import paths
from tracer.protocol.messages import RUN_ID

_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)
"""Any other name may be a web site's, made to resolve to this machine. The port is free, for ssh's tunnels."""
_RUN_PATH = re.compile(r"/runs/(r-[0-9a-z-]+)(|/|/data|/history|/ranks|/news)")
_HTML, _JSON = "text/html; charset=utf-8", "application/json"
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_NO_TOKEN = "These pages belong to another user. Open the address with the token that `collector serve` has printed."
_reading_a_whole_run = threading.Lock()
"""One request at a time, so that many tabs take no more memory than one. The news do not wait for it."""

Answer = tuple[HTTPStatus, dict[str, str], bytes]


class Handler(BaseHTTPRequestHandler):
    store: Path
    token: str
    timeout = 30

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        query, port = parse_qs(url.query), self.connection.getsockname()[1]
        has_token = access.has_token(self.token, query.get("token", [""])[0], self.headers, port)
        if not _HOST.fullmatch(self.headers.get("Host", "")):
            answer = _error(HTTPStatus.FORBIDDEN, "This page answers only to localhost.")
        elif not (has_token or access.is_own(self.client_address[1], port)):
            answer = _error(HTTPStatus.FORBIDDEN, _NO_TOKEN)
        else:
            answer = _try_to_answer(self.store, url.path, query)
        status, headers, body = answer
        if has_token and "token" in query:
            headers["Set-Cookie"] = f"{access.cookie_name(port)}={self.token}; Path=/; HttpOnly; SameSite=Strict"
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))} | _HEADERS).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # a tab was closed
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        """An address may have the token."""


def _try_to_answer(store: Path, path: str, query: dict[str, list[str]]) -> Answer:
    try:
        return _answer(store, path, query)
    except NotFound as error:
        return _error(HTTPStatus.NOT_FOUND, str(error))
    except Exception as error:  # a damaged run must not take the others' pages with it
        return _error(HTTPStatus.INTERNAL_SERVER_ERROR, f"cannot read the store: {type(error).__name__}: {error}")


def _answer(store: Path, path: str, query: dict[str, list[str]]) -> Answer:
    if path in ("/", "/rows"):
        return _page(pages.runs_page(*listing.runs(store), is_whole=path == "/"))
    if path == "/compare":
        with _reading_a_whole_run:
            return _page(
                pages.comparison_page([Run(_source(store, run)) for run in query.get("run", [])], is_live=True)
            )
    if not (match := _RUN_PATH.fullmatch(path)):
        raise NotFound(f"there is no page {path}")
    source, node = _source(store, match[1]), query.get("node", [""])[0]
    if not match[2]:
        return HTTPStatus.FOUND, {"Location": f"/runs/{source.id}/"}, b""
    if match[2] == "/":
        return _page(pages.live_page(Run(source)))
    if match[2] == "/news":
        return _json(news.news(source, {name: values[0] for name, values in query.items()}))
    if match[2] in ("/history", "/ranks"):
        with one_database():
            return _json((series.histories if match[2] == "/history" else series.rank_histories)(Run(source), node))
    with _reading_a_whole_run:
        marks, info = news.marks_of(source), Run(source).info
        taken = _snapshot(Source(store, source.id), (info.state, info.outcome, *paths.run_files(store, source.id)))
    return _json(dict(taken.data, sections=taken.sections, marks=marks))


def _source(store: Path, run: str) -> news.ListedSource:
    source = news.ListedSource(store, run)
    if not (RUN_ID.fullmatch(run) and source.files("runs")):
        raise NotFound(f"there is no run {run} in {store}")
    return source


@functools.lru_cache(maxsize=8)
def _snapshot(source: Source, version: object) -> pages.Snapshot:
    """A file is never replaced, so the same files make the same page."""
    return pages.snapshot(Run(source))


def _page(body: bytes) -> Answer:
    return HTTPStatus.OK, {"Content-Type": _HTML}, body


def _json(value: object) -> Answer:
    return HTTPStatus.OK, {"Content-Type": _JSON}, pages.to_json(value)


def _error(status: HTTPStatus, message: str) -> Answer:
    return status, {"Content-Type": _HTML}, pages.error_page(message)


def main(store: str, descriptor: str) -> None:
    Handler.store, Handler.token = Path(store), sys.stdin.readline().strip()
    if not Handler.token:
        return
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = socket.socket(fileno=int(descriptor))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
