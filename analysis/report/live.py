"""Serves a store's pages, read-only: python -m analysis.report.live STORE SOCKET. It ends when its stdin closes."""

import contextlib
import functools
import re
import socket
import sys
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from analysis.errors import NotFound
from analysis.report import pages, series
from analysis.run import Run
from analysis.source import Source
from analysis.where import read_where
from tracer.protocol import paths

_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)
"""Any other name may be a web site's, made to resolve to this machine. The port is free, for ssh's tunnels."""
_RUN_PATH = re.compile(r"/runs/(r-[0-9a-z-]+)/(|data|history)")
_HTML, _JSON = "text/html; charset=utf-8", "application/json"
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Handler(BaseHTTPRequestHandler):
    store: Path
    timeout = 30
    _reading = threading.Lock()
    """One request reads at a time, so that many tabs take no more memory than one."""

    def do_GET(self) -> None:
        if not _HOST.fullmatch(self.headers.get("Host", "")):
            self._send(HTTPStatus.FORBIDDEN, _HTML, pages.error_page("This page answers only to localhost."))
            return
        try:
            with self._reading:
                status, (kind, body) = HTTPStatus.OK, _answer(self.store, self.path)
        except NotFound as error:
            status, kind, body = HTTPStatus.NOT_FOUND, _HTML, pages.error_page(str(error))
        except Exception as error:  # a damaged run must not take the others' pages with it
            message = f"cannot read the store: {type(error).__name__}: {error}"
            status, kind, body = HTTPStatus.INTERNAL_SERVER_ERROR, _HTML, pages.error_page(message)
        self._send(status, kind, body)

    do_HEAD = do_GET

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # a tab was closed
            super().handle()

    def _send(self, status: HTTPStatus, kind: str, body: bytes) -> None:
        self.send_response(status)
        for name, value in {"Content-Type": kind, "Content-Length": str(len(body)), **_HEADERS}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def _answer(store: Path, target: str) -> tuple[str, bytes]:
    url = urlsplit(target)
    if url.path == "/":
        return _HTML, pages.runs_page(store)
    if not (match := _RUN_PATH.fullmatch(url.path)):
        raise NotFound(f"there is no page {url.path}")
    if match[1] not in paths.run_ids(store) or not (source := Source(store, match[1])).files("runs"):
        raise NotFound(f"there is no run {match[1]} in {store}")
    run = Run(source)
    if match[2] == "history":
        return _JSON, pages.to_json(series.histories(run, parse_qs(url.query).get("node", [""])[0]))
    where = read_where(source)
    trouble = tuple(where.lines()) if where.has_trouble else ()
    taken = _snapshot(source, (run.info.state, trouble, *paths.run_files(store, run.id)))
    if match[2] == "data":
        return _JSON, pages.to_json(dict(taken.data, sections=taken.sections))
    return _HTML, pages.live_page(taken)


@functools.lru_cache(maxsize=8)
def _snapshot(source: Source, version: object) -> pages.Snapshot:
    """A file is never replaced, so the same files make the same page."""
    return pages.snapshot(Run(source))


def main(store: str, descriptor: str) -> None:
    Handler.store = Path(store)
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = socket.socket(fileno=int(descriptor))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
