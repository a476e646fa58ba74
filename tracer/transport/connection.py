"""A sender's socket. It learns when the collector turns its token away, and never stops trying to connect."""

import math
import time
from typing import Any

import zmq
from zmq.utils.monitor import recv_monitor_message

from tracer.core import descriptors
from tracer.protocol import endpoints

_RETRY_AFTER_S = 2.0
_EVENTS = zmq.EVENT_CONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
_FAILURES_TO_BE_SURE = 3  # a collector that dies in the middle of a handshake also breaks one off


class Connection:
    def __init__(self, endpoint: str) -> None:
        self._endpoint = endpoint
        self._context: zmq.Context[Any] = zmq.Context()
        self._is_greeting = False
        self._failures = 0
        self._retry_at = math.inf
        self._open_sockets()

    @property
    def is_turned_away(self) -> bool:
        return self._failures >= _FAILURES_TO_BE_SURE and self._endpoint.startswith("tcp")

    def tend(self) -> None:
        while self._monitor.poll(0):
            event = recv_monitor_message(self._monitor)["event"]
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._failures = 0
            elif event == zmq.EVENT_DISCONNECTED:
                self._failures += self._is_greeting
            self._is_greeting = event == zmq.EVENT_CONNECTED
            self._retry_at = time.monotonic() + _RETRY_AFTER_S if event == zmq.EVENT_DISCONNECTED else math.inf
        if time.monotonic() >= self._retry_at:
            # ZeroMQ reconnects by itself, but not after a refused key or a garbled frame.
            descriptors.check_spare()
            self._retry_at = math.inf
            self._close_sockets()
            self._open_sockets()

    def close(self) -> None:
        self._close_sockets()
        self._context.term()

    def _open_sockets(self) -> None:
        self.socket = endpoints.dealer(self._context, self._endpoint)
        self._monitor = self.socket.get_monitor_socket(_EVENTS, f"inproc://monitor-{time.monotonic_ns()}")
        self.socket.connect(self._endpoint)

    def _close_sockets(self) -> None:
        self.socket.disable_monitor()
        self._monitor.close(0)
        self.socket.close()
