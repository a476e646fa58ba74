"""The addresses of collectors, and how to find this user's daemon."""

import errno
import json
import os
import re
import stat
import tempfile
from pathlib import Path
from socket import AF_UNIX, socket
from typing import Any

import zmq

from tracer.protocol import keys, messages

MAX_IPC_PATH_BYTES = 103  # sun_path holds 107 on Linux and 103 on macOS
_DEAD_AFTER_S = 10
_GREETING_MS = 2000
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


def dealer(context: zmq.Context[Any], endpoint: str) -> zmq.Socket[bytes]:
    """A socket that is ready to connect to `endpoint`."""
    token = keys.find_token() if endpoint.startswith("tcp://") else None
    socket: zmq.Socket[bytes] = context.socket(zmq.DEALER)
    socket.linger = 0
    socket.immediate = True  # queue nothing for a peer that is not there
    socket.ipv6 = "[" in endpoint
    socket.maxmsgsize = messages.MAX_FRAME_BYTES
    socket.reconnect_ivl = 20
    socket.reconnect_ivl_max = 200
    if token:
        socket.curve_serverkey, socket.curve_secretkey = token
        socket.curve_publickey = zmq.curve_public(token.client_secret)
        socket.reconnect_ivl, socket.reconnect_ivl_max = 100, 500
        socket.connect_timeout = 3000  # or else the kernel tries ever more rarely while the link is down
        notice_dead_peers(socket)
    return socket


def notice_dead_peers(socket: zmq.Socket[bytes]) -> None:
    """Ends a connection whose other side has vanished. ZeroMQ's own heartbeats would also end a slow one."""
    socket.tcp_keepalive, socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl = 1, _DEAD_AFTER_S // 2, 1
    socket.tcp_maxrt = _DEAD_AFTER_S * 1000


def ask(endpoint: str, kind: str, timeout_s: float, **fields: Any) -> dict[str, Any] | None:
    """One question to a collector, and its answer; None if none comes in time."""
    with zmq.Context() as context, dealer(context, endpoint) as socket:
        socket.connect(endpoint)
        if socket.poll(int(timeout_s * 1000), zmq.POLLOUT):
            socket.send(messages.header(kind, **fields))
            if socket.poll(int(timeout_s * 1000)):
                return dict(json.loads(socket.recv()))
    return None


def is_held(endpoint: str) -> bool:
    """Whether a process has this ipc socket open, even a suspended one."""
    with socket(AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(endpoint.removeprefix("ipc://")) in (0, errno.EAGAIN)


def is_daemon_running() -> bool:
    """Whether this user's `collector serve` on this machine takes a connection, as it does even while it is busy.

    An answer would be no test: some ranks of a job would get it in time, and the others would write elsewhere.
    """
    endpoint = daemon_endpoint()
    if not is_held(endpoint):
        return False
    with zmq.Context() as context, dealer(context, endpoint) as greeter:
        greeter.connect(endpoint)
        return bool(greeter.poll(_GREETING_MS, zmq.POLLOUT))  # a suspended one does not greet


def daemon_dir() -> Path | None:
    """The store of this user's `collector serve` on this machine, if one answers."""
    answer = ask(daemon_endpoint(), "info", 10) if is_daemon_running() else None
    return Path(answer["dir"]) if answer and "dir" in answer else None
