"""Bad messages and strangers are refused and counted, and other senders go on."""

import contextlib
import json
import os
import select
import shlex
import socketserver
import stat
import threading
from socket import create_connection

import pytest
import zmq
from support import collector, plain, python, wait_until

import analysis
from tracer.protocol import endpoints, keys, messages
from tracer.protocol.tables import TIMING

TCP = "tcp://127.0.0.1:0"


def refusals():
    return json.loads(collector("status", "--json").stdout)["refusals"]


def pasted(daemon):
    words = shlex.split(daemon.process.stdout.readline())
    assert words[0] == "export"
    return dict(word.split("=", 1) for word in words[1:])


def test_bad_messages_are_refused_and_counted_while_a_job_goes_on(start_daemon, start_job, connect, tmp_path):
    daemon = start_daemon()
    job, peer = start_job(), connect(daemon.endpoint)
    row = TIMING.pack(0, 0, 0, 0, 1, 1, 1)
    join = dict(key="../../escaped", named=True, ranked=True)
    for reason, frames in [
        ("not JSON", [peer.batch_header(1)[:-5]]),
        ("3 frames, not 2", [peer.batch_header(1), b'["node"]']),
        ("do not fit the table", [peer.batch_header(2), b'["node"]', row[:-1]]),
        ("over the limit", [peer.batch_header(3), b'["node"]', bytes(messages.MAX_FRAME_BYTES + 1)]),
        ("over the limit", [bytes(messages.MAX_HEADER_BYTES + 1)]),
        ("protocol version 2", [messages.encode(dict(version=2, type="info"))]),
        ("`run`", [messages.header("ping", **peer.address | dict(run="r-../../escaped"), seal={})]),
        ("`table`", [peer.batch_header(1, "../escaped"), b"[]", b""]),
        ("`join`", [messages.header("join", **peer.address, join=join)]),
        ("lacks its state", [peer.batch_header(1, "runs"), b"[{}]", b""]),
        ("not live", [messages.header("set", run="r-none", changes={}, steps=0, reset=False)]),
    ]:
        answer = peer.ask(*frames)
        while answer["type"] == "status":
            answer = json.loads(peer.socket.recv())
        assert reason in answer["refusal"]
        job("train()")
    peer.send(4)  # a refusal is final, so the stream goes on
    assert peer.ping()["received"]["timings"] == 4
    assert refusals() == {"malformed": 8, "oversized": 2, "wrong version": 1}
    job.end()
    assert "refused in all: 8 malformed, 2 oversized, 1 wrong version" in daemon.stop()
    assert sorted(plain("values", daemon.store).step) == list(range(11))
    assert list(plain("notes", daemon.store).topic) == ["refused batch"] * 4
    assert len(analysis.list_runs(daemon.store)) == 2 and not list(tmp_path.parent.rglob("*escaped*"))


def test_the_pasted_line_is_all_that_another_host_needs_and_it_lasts(start_daemon, start_job, tmp_path):
    daemon = start_daemon(TCP)
    variables = pasted(daemon)
    job = start_job(**variables, XDG_CONFIG_HOME=tmp_path / "another home")
    assert job("train(2) or tracer.flush()")
    daemon.kill()
    daemon = start_daemon(daemon.endpoint)
    assert pasted(daemon) == variables
    assert job("train(2) or tracer.finish()")
    assert sorted(plain("values", daemon.store).step) == [0, 1, 2, 3]
    secret = variables["TRACER_TOKEN"].encode()
    assert not any(secret in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert not (tmp_path / "another home").exists()


def test_the_daemon_s_own_user_pastes_nothing(start_daemon, start_job):
    daemon = start_daemon(TCP)
    assert start_job(TRACER_COLLECTOR=daemon.endpoint)("train() or tracer.finish()")
    assert start_job()("train() or tracer.finish()")
    assert len(analysis.list_runs(daemon.store)) == 2


def test_a_job_without_the_token_is_told_and_its_rows_can_follow(start_daemon, start_job, tmp_path):
    daemon = start_daemon(TCP)
    stranger = dict(TRACER_COLLECTOR=daemon.endpoint, XDG_CONFIG_HOME=str(tmp_path / "another home"))
    job = start_job(**stranger)
    job("train(3)")
    assert any("TRACER_TOKEN is missing or wrong" in line for line, _ in zip(job.process.stderr, "ab", strict=False))
    job.end()
    (spool,) = (tmp_path / "traces/_spool").iterdir()
    assert "TRACER_TOKEN is missing or wrong" in collector("deliver", spool, env=stranger, status=2).stderr
    assert refusals()["unauthenticated"] >= 3 and analysis.list_runs(daemon.store).empty
    collector("deliver", spool, env=stranger | pasted(daemon))
    assert len(plain("values", daemon.store)) == 3


@pytest.mark.parametrize("mechanism", ["none", "plain", "a key of its own"])
def test_a_stranger_can_neither_write_nor_control(start_daemon, start_job, mechanism):
    daemon = start_daemon(TCP)
    job = start_job(TRACER_COLLECTOR=daemon.endpoint)
    assert job("train() or tracer.flush()")
    run = job("tracer.current_run().id")
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = 0
        if mechanism == "plain":
            socket.plain_username, socket.plain_password = b"user", b"password"
        elif mechanism != "none":
            socket.curve_serverkey = keys.own_keys().token.server_public
            socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.connect(daemon.endpoint)
        socket.send(messages.header("set", run=run, changes=dict(level=0), steps=0, reset=False))
        header = messages.header("batch", run=run, stream="0" * 16, rank=1, table="steps", seq=1)
        socket.send_multipart([header, b'[{"step": 99}]', b""])
        wait_until(lambda: endpoints.ask(daemon.endpoint, "info", 10)["refusals"].get("unauthenticated"))
        assert not socket.poll(500)
    assert job("train() or tracer.finish()")
    daemon.stop()
    assert sorted(plain("values", daemon.store).step) == sorted(plain("steps", daemon.store).step) == [0, 1]


@contextlib.contextmanager
def relay_to(endpoint):
    """Yields another endpoint, and the bytes that pass through it. A job's watcher may connect too."""
    passed = bytearray()

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            address = "127.0.0.1", int(endpoint.rpartition(":")[2])
            with create_connection(address) as far, contextlib.suppress(ConnectionError):
                other_end = {self.request: far, far: self.request}
                while data := (source := select.select(other_end, [], [])[0][0]).recv(1 << 16):
                    passed.extend(data)
                    other_end[source].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"tcp://127.0.0.1:{server.server_address[1]}", passed
        finally:
            server.shutdown()


def test_nothing_crosses_the_wire_in_the_clear(start_daemon, start_job):
    daemon = start_daemon(TCP)
    with relay_to(daemon.endpoint) as (endpoint, passed):
        job = start_job(TRACER_COLLECTOR=endpoint)
        job("train(3)")
        job.process.stdin.close()
        job.process.wait()
    assert len(plain("values", daemon.store)) == 3
    assert len(passed) > 1000 and b"layer" not in passed and b"version" not in passed


def test_the_socket_and_the_keys_are_private(start_daemon):
    start_daemon(TCP)
    socket = endpoints.daemon_endpoint().removeprefix("ipc://")
    modes = [stat.S_IMODE(os.stat(path).st_mode) for path in (socket, os.path.dirname(socket), keys.keys_path())]
    assert modes == [0o600, 0o700, 0o600]
    keys.keys_path().chmod(0o644)
    assert "other users can read" in collector("serve", "--listen", TCP, status=2).stderr


def test_a_token_that_was_pasted_in_part_is_named():
    variables = dict(TRACER_COLLECTOR="tcp://127.0.0.1:9", TRACER_TOKEN=keys.own_keys().token.spell()[:-1])
    errors = python("-c", "import tracer; tracer.set_trace_level(1)", env=variables, status=1).stderr
    assert "TRACER_TOKEN is not a valid token" in errors and variables["TRACER_TOKEN"] not in errors


@pytest.mark.parametrize("endpoint", [None, TCP])
def test_a_second_daemon_on_the_same_socket_is_refused(start_daemon, endpoint):
    daemon = start_daemon(endpoint)
    assert "another collector" in collector("serve", "--listen", daemon.endpoint, status=2).stderr
    assert str(daemon.store) in collector("status", "--collector", daemon.endpoint).stdout
