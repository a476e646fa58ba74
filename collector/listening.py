"""Binds the collector's sockets, without taking an address from anyone."""

import contextlib
import os
from pathlib import Path
from typing import Any

import zmq

from collector.store.writers import try_lock
from tracer.protocol import messages


class CannotListen(ValueError):
    pass


def listen(context: zmq.Context[Any], endpoint: str, cleanup: contextlib.ExitStack) -> zmq.Socket[bytes]:
    socket: zmq.Socket[bytes] = cleanup.enter_context(context.socket(zmq.ROUTER))
    socket.linger = 200  # for the last acknowledgements
    socket.maxmsgsize = messages.MAX_FRAME_BYTES
    socket.rcvhwm = 4  # messages for each sender; the rest wait in its own outbox
    socket.backlog = 1024
    socket.ipv6 = "[" in endpoint
    try:
        if endpoint.startswith("ipc://"):
            path = Path(endpoint.removeprefix("ipc://"))
            _claim(path, cleanup)
            mask = os.umask(0o177)
            try:
                socket.bind(endpoint)
            finally:
                os.umask(mask)
            cleanup.callback(path.unlink, missing_ok=True)
        else:
            socket.bind(endpoint.replace("//localhost:", "//127.0.0.1:"))
    except (zmq.ZMQError, OSError) as error:
        raise CannotListen(f"cannot listen on {endpoint}: {os.strerror(error.errno or 0)}") from None
    return socket


def _claim(path: Path, cleanup: contextlib.ExitStack) -> None:
    """ZeroMQ would replace whatever is at `path`: another collector's socket, or a file."""
    if os.path.lexists(path) and not path.is_socket():
        raise CannotListen(f"cannot listen on ipc://{path}: a file is there")
    if not (lock := try_lock(path.with_name(f"{path.name}.lock"))):
        raise CannotListen(f"another collector is listening on ipc://{path}: stop it, or choose another with --listen")
    cleanup.enter_context(lock)
