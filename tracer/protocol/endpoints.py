"""The addresses of collectors, and how to find this user's daemon."""

import json
import os
import re
import stat
import tempfile
from pathlib import Path
from typing import Any

import zmq

from tracer.protocol import messages

MAX_IPC_PATH_BYTES = 103  # sun_path holds 107 on Linux and 103 on macOS
_TCP = re.compile(r"tcp://(?P<host>[\w.*-]+|\[[0-9a-fA-F:.]+\]):(?P<port>[0-9]{1,5})")


def parse_endpoint(text: str) -> str:
    """The endpoint in its absolute form; ValueError if it is malformed."""
    if (tcp := _TCP.fullmatch(text)) and int(tcp["port"]) < 65536:
        return text
    if text.startswith("ipc://") and text != "ipc://":
        path = os.path.abspath(text.removeprefix("ipc://"))
        if len(os.fsencode(path)) > MAX_IPC_PATH_BYTES:
            raise ValueError(f"the socket path {path} is longer than {MAX_IPC_PATH_BYTES} bytes")
        return f"ipc://{path}"
    raise ValueError(f"{text!r} is not an endpoint: write tcp://HOST:PORT or ipc:///PATH")


def runtime_dir() -> Path:
    """The directory for this user's sockets, which no other user can enter."""
    base = os.environ.get("XDG_RUNTIME_DIR") or tempfile.gettempdir()
    if len(os.fsencode(base)) > MAX_IPC_PATH_BYTES - 45 or not os.access(base, os.W_OK):
        base = "/tmp"
    directory = Path(base, f"nodetrace-{os.getuid()}")
    directory.mkdir(mode=0o700, exist_ok=True)
    found = directory.lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode) or found.st_mode & 0o077:
        raise PermissionError(f"{directory} must be a directory that only you can enter: remove it")
    return directory


def daemon_endpoint() -> str:
    return f"ipc://{runtime_dir() / 'daemon'}"


def connect(context: zmq.Context[Any], endpoint: str) -> zmq.Socket[bytes]:
    socket: zmq.Socket[bytes] = context.socket(zmq.DEALER)
    socket.linger = 0
    socket.immediate = True  # queue nothing for a peer that is not there
    socket.ipv6 = "[" in endpoint
    socket.maxmsgsize = messages.MAX_FRAME_BYTES
    socket.reconnect_ivl = 20
    socket.reconnect_ivl_max = 200
    socket.connect(endpoint)
    return socket


def ask(endpoint: str, kind: str, timeout_s: float, **fields: Any) -> dict[str, Any] | None:
    """One question to a collector, and its answer; None if none comes in time."""
    with zmq.Context() as context, connect(context, endpoint) as socket:
        if socket.poll(int(timeout_s * 1000), zmq.POLLOUT):
            socket.send(messages.header(kind, **fields))
            if socket.poll(int(timeout_s * 1000)):
                return dict(json.loads(socket.recv()))
    return None


def daemon_dir() -> Path | None:
    """The store of this user's `collector serve` on this machine, if one answers."""
    endpoint = daemon_endpoint()
    answer = ask(endpoint, "info", 0.5) if os.path.exists(endpoint.removeprefix("ipc://")) else None
    return Path(answer["dir"]) if answer and "dir" in answer else None
