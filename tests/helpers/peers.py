"""Jobs that a test steers, and a peer that speaks the protocol by hand."""

import json
import os
import time

import zmq
from support import NUMPY_PROGRAM, start_python

from tracer.protocol import endpoints, messages
from tracer.protocol.tables import TIMING

# Each line on stdin is Python to run; `train(n)` takes n steps.
STEERED = """
step = 0

def train(count=1, size=4):
    global step
    for _ in range(count):
        tracer.step()
        layer(np.full(size, float(step)))
        step += 1

for line in sys.stdin:
    print(repr(eval(line)), flush=True)
"""


class Job:
    def __init__(self, program=NUMPY_PROGRAM + STEERED, prefix=(), **variables):
        variables = {"TRACER_LEVEL": "1000"} | {name: str(value) for name, value in variables.items()}
        self.process = start_python("-c", program, env=variables, stdin=-1, prefix=prefix)
        self("tracer.set_node_timing(False)")

    def __call__(self, code):
        self.process.stdin.write(code + "\n")
        self.process.stdin.flush()
        answer = self.process.stdout.readline()
        assert answer, self.process.stderr.read()
        return eval(answer)

    def end(self):
        """Returns what it wrote to stderr."""
        errors = self.process.communicate(timeout=90)[1]
        assert self.process.returncode == 0, errors
        return errors


class Peer:
    def __init__(self, endpoint, run="r-by-hand", stream=None, rank=0):
        self.address = dict(run=run, stream=stream or os.urandom(8).hex(), rank=rank)
        self.socket = endpoints.dealer(zmq.Context.instance(), endpoint)
        self.socket.sndtimeo = self.socket.rcvtimeo = 30_000
        self.socket.connect(endpoint)

    def ask(self, *frames):
        self.socket.send_multipart(frames)
        return json.loads(self.socket.recv())

    def batch_header(self, seq, table="timings", oldest=False):
        return messages.header("batch", **self.address, table=table, seq=seq, oldest=oldest)

    def send(self, seq, oldest=False):
        """One row of `timings`, whose step is `seq`."""
        row = TIMING.pack(seq, 0, 0, 0, 1, 1, 1)
        self.socket.send_multipart([self.batch_header(seq, oldest=oldest), b'["node"]', row])

    def ping(self, **seal):
        echo = dict(epoch=time.monotonic_ns(), sent={})
        answer = self.ask(messages.header("ping", **self.address, seal=seal, echo=echo))
        while answer.get("echo") != echo and answer["type"] != "refusal":
            answer = json.loads(self.socket.recv())
        return answer
