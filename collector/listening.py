"""The collector's sockets: private on ipc, encrypted and closed to strangers on tcp, and taken from nobody."""

import contextlib
import hmac
import os
from pathlib import Path
from typing import Any

import zmq

from collector.refusals import Refusal, Refusals
from collector.store.writers import try_lock
from tracer.protocol import endpoints, keys, messages

Peer = tuple[zmq.Socket[bytes], bytes]

CUT_AT_BYTES = 8 * messages.MAX_FRAME_BYTES
"""ZeroMQ cuts a connection at such a frame and tells nobody. Below it, we can refuse an oversized one and say why."""
_FAILED_HANDSHAKES = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)
_DOMAIN = "nodetrace"


class CannotListen(ValueError):
    pass


class Listeners:
    def __init__(self, context: zmq.Context[Any], cleanup: contextlib.ExitStack, refusals: Refusals) -> None:
        self._context = context
        self._cleanup = cleanup
        self._refusals = refusals
        self._poller = zmq.Poller()
        self._monitors: list[zmq.Socket[bytes]] = []

    def listen(self, endpoint: str) -> str:
        socket: zmq.Socket[bytes] = self._cleanup.enter_context(self._context.socket(zmq.ROUTER))
        socket.linger = 200  # for the last acknowledgements
        socket.maxmsgsize = CUT_AT_BYTES
        socket.rcvhwm = 4  # messages for each sender; the rest wait in its own outbox
        socket.backlog = 1024
        socket.ipv6 = "[" in endpoint
        if is_tcp := endpoint.startswith("tcp://"):
            self._guard(socket)
        try:
            if is_tcp:
                socket.bind(endpoint.replace("//localhost:", "//127.0.0.1:"))
            else:
                self._bind_privately(socket, Path(endpoint.removeprefix("ipc://")))
        except (zmq.ZMQError, OSError) as error:
            advice = ": is another collector listening there?" if error.errno == zmq.EADDRINUSE else ""
            raise CannotListen(f"cannot listen on {endpoint}: {os.strerror(error.errno or 0)}{advice}") from None
        self._poller.register(socket, zmq.POLLIN)
        return socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def receive(self, timeout_s: float) -> list[tuple[Peer, list[memoryview]]]:
        """At most one message from each socket."""
        received = []
        for socket, _ in self._poller.poll(int(timeout_s * 1000) + bool(timeout_s)):
            identity, *frames = socket.recv_multipart(copy=False)
            if socket in self._monitors:
                self._refusals.count(Refusal("a peer connected without the token", "unauthenticated"))
            else:
                received.append(((socket, identity.bytes), [frame.buffer for frame in frames]))
        return received

    def _guard(self, socket: zmq.Socket[bytes]) -> None:
        from zmq.auth.thread import ThreadAuthenticator

        own = keys.own_keys()
        authenticator = ThreadAuthenticator(self._context)
        authenticator.start()
        self._cleanup.callback(authenticator.stop)
        authenticator.configure_curve_callback(_DOMAIN, _OnlyKey(zmq.curve_public(own.client_secret)))
        socket.curve_server, socket.curve_secretkey = True, own.server_secret
        socket.zap_domain = _DOMAIN.encode()
        socket.zap_enforce_domain = True  # or else any key would do once the authenticator has stopped
        endpoints.notice_dead_peers(socket)
        monitor = socket.get_monitor_socket(_FAILED_HANDSHAKES)
        self._cleanup.callback(monitor.close, 0)
        self._cleanup.callback(socket.disable_monitor)
        self._monitors.append(monitor)
        self._poller.register(monitor, zmq.POLLIN)

    def _bind_privately(self, socket: zmq.Socket[bytes], path: Path) -> None:
        # ZeroMQ would replace whatever is at `path`: another collector's socket, or a file.
        if os.path.lexists(path) and not path.is_socket():
            raise CannotListen(f"cannot listen on ipc://{path}: a file is there")
        if not (lock := try_lock(path.with_name(f"{path.name}.lock"))):
            raise CannotListen(
                f"another collector is listening on ipc://{path}: stop it, or choose another with --listen"
            )
        self._cleanup.enter_context(lock)
        mask = os.umask(0o177)
        try:
            socket.bind(f"ipc://{path}")
        finally:
            os.umask(mask)
        self._cleanup.callback(path.unlink, missing_ok=True)


class _OnlyKey:
    def __init__(self, public: bytes) -> None:
        self._public = public

    def callback(self, domain: str, key: bytes) -> bool:
        return hmac.compare_digest(key, self._public)
